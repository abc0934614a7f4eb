partition_sources = files('dataflow.c', 'grouping.c', 'op_list.c', 'partition.c')

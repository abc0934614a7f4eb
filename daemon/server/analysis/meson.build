server_sources += files('chunk.c', 'common.c', 'loops.c', 'partition.c', 'service.c', 'trace.c')

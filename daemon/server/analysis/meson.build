server_sources += files('chunk.c', 'common.c', 'partition.c', 'service.c', 'trace.c')

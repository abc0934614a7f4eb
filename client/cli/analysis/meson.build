cli_sources += files('chunk.c', 'commands.c', 'partition.c', 'regions.c', 'trace.c')

cli_sources += files('cache.c', 'status.c')

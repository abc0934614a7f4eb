server_sources += files('codec.c', 'service.c')

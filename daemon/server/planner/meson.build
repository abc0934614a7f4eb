server_sources += files('service.c')

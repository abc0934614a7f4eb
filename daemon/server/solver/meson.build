server_sources += files('problem_decode.c', 'service.c')

server_sources += files('batch.c', 'inspect.c', 'make_plan.c', 'reuse.c', 'service.c')

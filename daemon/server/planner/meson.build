server_sources += files('inspect.c', 'make_plan.c', 'reuse.c', 'service.c')

server_sources += files('inspect.c', 'make_plan.c', 'names_encode.c', 'options.c', 'plan_decode.c',
                        'plan_encode.c', 'reuse.c', 'service.c', 'strategy_encode.c')

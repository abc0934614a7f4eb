summary_sources = files('batch_dims.c', 'roles.c', 'scheme.c', 'work.c')

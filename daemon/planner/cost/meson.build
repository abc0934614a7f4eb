cost_sources = files('cluster.c', 'kernels.c', 'profiles.c', 'network.c', 'usable_memory.c')

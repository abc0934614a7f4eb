cost_sources = files('cluster.c', 'profiles.c', 'network.c')

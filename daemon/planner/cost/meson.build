cost_sources = files('cluster.c', 'network.c')

shard_sources = files('flow.c', 'grain.c', 'op_cost.c', 'port.c', 'propagate.c', 'strategy.c')

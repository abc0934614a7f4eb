shard_sources += files('describe.c', 'flow.c', 'inner_factors.c', 'layout_pair.c', 'op_cost.c',
  'propagate.c', 'strategy.c')

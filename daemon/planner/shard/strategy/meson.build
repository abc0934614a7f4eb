shard_sources += files('attention_tiles.c', 'describe.c', 'flow.c', 'inner_factors.c', 'layout_pair.c', 'op_cost.c', 'op_traffic.c',
  'routed_cost.c',
  'propagate.c', 'reruns.c', 'split_attention.c', 'split_attention_cost.c', 'strategy.c')

shard_sources += files('alternatives.c', 'attempt.c', 'baselines.c', 'candidates.c', 'choice.c', 'chunks.c',
  'extract.c', 'head_chunks.c', 'host_share.c', 'offload.c', 'pairs.c', 'smallest.c', 'stages.c', 'time_limit.c')

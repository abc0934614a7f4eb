shard_sources += files('alternatives.c', 'baselines.c', 'candidates.c', 'choice.c', 'chunks.c',
  'extract.c', 'host_share.c', 'meshes.c', 'pairs.c', 'smallest.c', 'stages.c', 'time_limit.c')

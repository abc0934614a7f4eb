shard_sources += files('alternatives.c', 'choice.c', 'chunks.c', 'extract.c', 'meshes.c',
  'stages.c', 'time_limit.c')

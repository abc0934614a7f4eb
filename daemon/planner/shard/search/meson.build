shard_sources += files('alternatives.c', 'choice.c', 'chunks.c', 'extract.c', 'guards.c',
  'meshes.c', 'stages.c')

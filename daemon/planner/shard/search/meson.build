shard_sources += files('alternatives.c', 'chunks.c', 'extract.c', 'guards.c', 'local_program.c',
  'meshes.c', 'stages.c', 'time_limit.c')

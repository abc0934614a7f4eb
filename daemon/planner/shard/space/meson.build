shard_sources += files('memory.c', 'memory_owners.c', 'model.c', 'options.c', 'pins.c',
  'restrict.c', 'space.c', 'traffic.c')

shard_sources += files('attention_request.c', 'expert_policy.c',
  'host_time.c', 'link_tables.c', 'memory.c', 'memory_owners.c', 'model.c',
  'offload_time.c', 'options.c', 'pins.c', 'restrict.c', 'savings.c', 'space.c', 'stage_memory.c', 'traffic.c')

pipeline_sources = files('schedule_memory.c', 'schedule_order.c', 'schedule_simulate.c',
  'schedule_verify.c')

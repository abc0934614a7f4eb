program_sources = files('cut.c', 'emit.c', 'expand.c', 'from_graph.c',
  'guards.c', 'local_program.c',
  'memory.c', 'one_device.c', 'order.c', 'program.c', 'schedule.c', 'simulate.c', 'strides.c',
  'temporaries.c', 'verify.c', 'verify_axis.c', 'verify_schedule.c')

program_sources = files('memory.c', 'program.c', 'strides.c', 'temporaries.c', 'verify.c',
  'verify_axis.c')

cli_sources += files('assemble.c', 'checkpoint.c', 'commands.c', 'job.c', 'layouts.c', 'paths.c',
  'safetensors.c', 'staging.c')

cli_sources += files('call_line.c', 'calls.c', 'commands.c', 'graph_argument.c', 'hf_model.c',
  'show.c')
cli_deps += dependency('zlib')

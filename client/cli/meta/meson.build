cli_sources += files('commands.c', 'graph_argument.c')

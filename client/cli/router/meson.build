cli_sources += files('cluster.c', 'commands.c', 'steps.c')

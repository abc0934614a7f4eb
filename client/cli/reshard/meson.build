cli_sources += files('commands.c', 'layouts.c')

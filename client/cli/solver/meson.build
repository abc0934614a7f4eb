cli_sources += files('commands.c', 'instance.c')
cli_deps += dependency('zlib')

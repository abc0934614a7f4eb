cli_sources = files('arguments.c', 'cli.c', 'commands.c', 'help.c', 'python.c', 'table.c')
cli_deps = [client_dep]
foreach area : ['planner', 'meta', 'solver', 'router', 'reshard', 'analysis', 'calibrate', 'admin']
  subdir(area)
endforeach

cli_lib = static_library('sp_cli', cli_sources, dependencies: cli_deps)
cli_dep = declare_dependency(link_with: cli_lib, dependencies: cli_deps)

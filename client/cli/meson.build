cli_sources = files()
cli_deps = [client_dep]
foreach area : ['planner', 'meta', 'solver', 'router', 'reshard', 'analysis']
  subdir(area)
endforeach

cli_lib = static_library('sp_cli', cli_sources, dependencies: cli_deps)
cli_dep = declare_dependency(link_with: cli_lib, dependencies: cli_deps)

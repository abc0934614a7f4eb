server_sources = files()
server_deps = [planner_dep, messages_dep, dependency('libuv')]
foreach area : ['planner', 'meta', 'solver', 'router', 'transfer', 'analysis']
  subdir(area)
endforeach

server_lib = static_library('sp_server', server_sources, dependencies: server_deps)
server_dep = declare_dependency(link_with: server_lib, dependencies: server_deps)

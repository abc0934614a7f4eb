server_sources = files('access.c', 'admin.c', 'cache.c', 'call.c', 'config.c', 'daemon.c',
  'health.c', 'listener.c', 'log.c', 'metrics.c', 'listeners.c', 'outbox.c', 'pool.c',
  'reflection.c', 'request.c', 'schedule.c', 'scrape.c', 'services.c', 'systemd.c')
server_deps = [planner_dep, store_dep, rpc_dep, standard_dep, dependency('libcrypto')]
foreach area : ['codec', 'planner', 'meta', 'solver', 'router', 'transfer', 'analysis']
  subdir(area)
endforeach

server_lib = static_library('sp_server', server_sources, dependencies: server_deps)
server_dep = declare_dependency(link_with: server_lib, dependencies: server_deps)

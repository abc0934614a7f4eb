benchmark('route', executable('route_bench', 'route_bench.c', dependencies: planner_dep))
benchmark('service', executable('service_bench', 'service_bench.c', dependencies: client_dep),
  args: [shardpland, meson.project_source_root() / 'tests/data/models'], timeout: 600)
executable('problem_dump', 'problem_dump.c', link_with: planning_lib,
  dependencies: [graphs_dep, messages_dep])

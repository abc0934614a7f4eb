benchmark('route', executable('route_bench', 'route_bench.c', dependencies: planner_dep))

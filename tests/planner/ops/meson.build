executable('op-probe', 'probe.c', dependencies: planner_dep)

# The Python tests in this folder run it.
op_probe = executable('op-probe', 'probe.c', dependencies: planner_dep)

foreach name : ['random_calls', 'user']
  test('ops_' + name, executable(name + '_test', name + '_test.c', dependencies: graphs_dep))
endforeach

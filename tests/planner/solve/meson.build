problems_lib = static_library('test_problems', 'problems.c', dependencies: planner_dep)
foreach name : ['elimination', 'solve', 'stages']
  test(name, executable(name + '_test', name + '_test.c', link_with: problems_lib,
    dependencies: [planner_dep, cmocka]), timeout: 120)
endforeach

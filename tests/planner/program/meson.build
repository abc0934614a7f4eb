test('program', executable('program_test', 'program_test.c', link_with: planning_lib,
  dependencies: graphs_dep))

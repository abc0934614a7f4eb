planning_lib = static_library('test_planning', 'planning.c', dependencies: graphs_dep)
foreach name : ['eager', 'edges', 'search', 'solver']
  test('shard_' + name, executable(name + '_test', name + '_test.c', link_with: planning_lib,
    dependencies: graphs_dep))
endforeach

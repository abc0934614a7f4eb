foreach name : ['blocks', 'build', 'models', 'size']
  test('graph_' + name, executable(name + '_test', name + '_test.c', dependencies: graphs_dep))
endforeach

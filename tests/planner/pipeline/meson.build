foreach name : ['schedule']
  test('pipeline_' + name, executable(name + '_test', name + '_test.c', dependencies: graphs_dep))
endforeach

foreach name : ['grouping', 'partition']
  test(name, executable(name + '_test', name + '_test.c', dependencies: graphs_dep))
endforeach

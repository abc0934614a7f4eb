foreach name : ['trace', 'chunk']
  test(name, executable(name + '_test', name + '_test.c', dependencies: graphs_dep))
endforeach

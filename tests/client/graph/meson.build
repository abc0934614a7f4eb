test('graph_file', executable('graph_file_test', 'graph_file_test.c', dependencies: graphs_dep))

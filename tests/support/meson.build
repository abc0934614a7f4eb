graphs_external = [planner_dep, messages_dep, libzip, cmocka]
graphs_lib = static_library('test_graphs', 'graphs.c', 'graph_notation.c', graph_decode_source,
  graph_file_sources, dependencies: graphs_external,
  c_args: '-DSP_TEST_MODELS="@0@"'.format(meson.project_source_root() / 'tests/data/models'))
graphs_dep = declare_dependency(link_with: graphs_lib, dependencies: graphs_external)

layout_reference = static_library('layout_reference', 'reference.c',
  dependencies: [planner_dep, cmocka])
foreach name : ['layout', 'lower', 'route', 'cluster']
  test(name, executable(name + '_test', name + '_test.c', link_with: layout_reference,
    dependencies: [planner_dep, cmocka],
    c_args: '-DSP_TEST_LAYOUTS="@0@"'.format(meson.project_source_root() / 'tests/data/layouts')))
endforeach

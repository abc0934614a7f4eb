test('kernels', executable('kernels_test', 'kernels_test.c', link_with: cpu_kernels_lib,
  dependencies: [base_dep, cmocka]))

crew_deps = [engine_dep, planner_dep, cmocka]
crew_lib = static_library('crew', 'change.c', 'crew.c', 'simulated_gpu.c',
  '../../daemon/server/router/transfer_list.c', link_with: layout_reference, dependencies: crew_deps)
foreach name : ['engine', 'faults']
  test(name, executable(name + '_test', name + '_test.c', link_with: crew_lib,
    dependencies: crew_deps), timeout: 120)
endforeach

test('kernels', executable('kernels_test', 'kernels_test.c', link_with: cpu_kernels_lib,
  dependencies: [base_dep, cmocka]))

crew_deps = [engine_dep, planner_dep, cmocka]
crew_lib = static_library('crew', 'change.c', 'crew.c', 'simulated_gpu.c',
  '../../daemon/server/router/transfer_list.c', link_with: layout_reference, dependencies: crew_deps)
foreach name : ['engine', 'faults']
  test(name, executable(name + '_test', name + '_test.c', link_with: crew_lib,
    dependencies: crew_deps), timeout: 120)
endforeach

# UCX's CUDA module loads these two by their names.
drivers = []
foreach name : ['cuda', 'nvidia-ml']
  drivers += shared_library(name, 'simulated_driver.c', include_directories: root_include,
    soversion: 1, build_by_default: false)
endforeach
test('device', executable('device_test', 'device_test.c', link_with: crew_lib,
  dependencies: crew_deps), depends: drivers, timeout: 120,
  env: {'SHARDPLAN_TEST_DRIVERS': meson.current_build_dir()})

if nvcc.found()
  # Meson 1.0 takes no custom target as a test's program.
  runner = find_program('env')
  test('cuda', runner, args: cuda_test.full_path(), depends: cuda_test, suite: 'cuda')
  benchmark('cuda', runner, args: [cuda_test.full_path(), '--benchmark'], depends: cuda_test, suite: 'cuda')

  wrapped = []
  foreach name : ['GetDeviceCount', 'GetDevice', 'SetDevice', 'GetDriverEntryPoint',
    'GetDriverEntryPointByVersion', 'DeviceGetStreamPriorityRange', 'StreamCreateWithPriority', 'Malloc',
    'Free', 'FreeHost', 'LaunchHostFunc', 'StreamQuery', 'StreamSynchronize']
    wrapped += '-Wl,--wrap=cuda' + name
  endforeach
  test('contexts', executable('contexts_test', 'contexts_test.c', cuda_kernels, link_args: wrapped,
    dependencies: [base_dep, cmocka, cuda_libraries, dependency('dl'), dependency('threads')]))
endif

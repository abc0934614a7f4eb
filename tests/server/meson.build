probe_daemon = executable('probe_daemon', 'probe_daemon.c', dependencies: server_dep)
test('config', executable('config_test', 'config_test.c', dependencies: [server_dep, cmocka]))

whole_request_test = executable('whole_request_test', 'whole_request_test.c', library_source,
  dependencies: [server_dep, client_dep, cmocka], link_args: '-Wl,--wrap=malloc,--wrap=calloc',
  c_args: '-DSP_TEST_MODELS="@0@"'.format(meson.project_source_root() / 'tests/data/models'))
test('library', whole_request_test, args: 'the_library*')
test('allocation failure', whole_request_test, args: 'any_allocation*')
test('daemon threads', whole_request_test, args: 'many_threads*', suite: 'threads',
  env: {'TSAN_OPTIONS': 'suppressions=' + meson.current_source_dir() / 'tsan.supp'})

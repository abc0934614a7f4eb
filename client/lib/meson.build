client_sources = files('private_daemon.c')
client_deps = [rpc_dep]
subdir('graph')

client_lib = static_library('sp_client', client_sources, dependencies: client_deps,
  c_args: '-DSP_BINDIR="@0@"'.format(get_option('prefix') / get_option('bindir')),
  gnu_symbol_visibility: 'hidden')
client_dep = declare_dependency(link_with: client_lib, dependencies: client_deps)

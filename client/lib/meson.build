client_sources = files('private_daemon.c')
client_deps = [rpc_dep]
subdir('graph')
subdir('checkpoint')

client_lib = static_library('sp_client', client_sources, dependencies: client_deps,
  c_args: '-DSP_BINDIR="@0@"'.format(get_option('prefix') / get_option('bindir')),
  gnu_symbol_visibility: 'hidden')
client_dep = declare_dependency(link_with: client_lib, dependencies: client_deps)

library_source = files('shardplan.c')
libshardplan = shared_library('shardplan', library_source, dependencies: client_dep,
  gnu_symbol_visibility: 'hidden', soversion: 0, install: true, link_depends: 'exports.map',
  # gRPC's threads outlive every client, so dlclose must leave the code in place.
  link_args: ['-Wl,-z,nodelete',
    '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map'])
libshardplan_dep = declare_dependency(link_with: libshardplan, include_directories: '.')
install_headers('shardplan.h')
import('pkgconfig').generate(name: 'shardplan', description: 'Client of the shardplan daemon',
  libraries: ['-L${libdir}', '-lshardplan'])

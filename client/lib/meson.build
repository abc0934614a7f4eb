client_sources = files()
client_deps = [messages_dep, dependency('libuv')]
subdir('graph')

client_lib = static_library('sp_client', client_sources, dependencies: client_deps,
  gnu_symbol_visibility: 'hidden')
client_dep = declare_dependency(link_with: client_lib, dependencies: client_deps)

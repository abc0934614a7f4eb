base_external = [dependency('threads'), cc.find_library('m'), dependency('iconv'),
  dependency('libsodium'),
  dependency('libxxhash', version: '>=0.8'), dependency('yajl')]
base_lib = static_library('sp_base',
  files('arena.c', 'digest.c', 'dtype.c', 'error.c', 'intern.c', 'stop.c', 'text.c'),
  files('file.c', 'json_writer.c', 'parse.c', 'suggest.c', 'utf8.c'),
  include_directories: root_include, dependencies: base_external,
  gnu_symbol_visibility: 'hidden')
base_dep = declare_dependency(link_with: base_lib, include_directories: root_include,
  dependencies: base_external)

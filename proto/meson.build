protoc = find_program('protoc')
proto_source_root = meson.current_source_dir()
proto_build_root = meson.current_build_dir()
subdir('shardplan/v1')

protobuf_c = dependency('libprotobuf-c')
proto_include = include_directories('.')
messages_lib = static_library('sp_messages', messages, dependencies: protobuf_c,
  include_directories: proto_include, gnu_symbol_visibility: 'hidden')
messages_dep = declare_dependency(link_with: messages_lib, sources: generated_headers,
  include_directories: proto_include, dependencies: [protobuf_c, base_dep])

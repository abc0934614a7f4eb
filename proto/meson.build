protoc = find_program('protoc')
proto_source_root = meson.current_source_dir()
proto_build_root = meson.current_build_dir()
subdir('shardplan/v1')

# Messages alone. A library that Python loads may link these, but never gRPC: Debian's libgrpc and
# grpcio's own copy cannot share a process.
protobuf_c = dependency('libprotobuf-c')
proto_include = include_directories('.')
messages_lib = static_library('sp_messages', messages,
  files('address.c', 'from_json.c', 'message.c', 'packet.c', 'plan_check.c', 'scalar.c', 'schema.c',
    'to_json.c'),
  dependencies: [protobuf_c, base_dep], include_directories: proto_include,
  gnu_symbol_visibility: 'hidden')
messages_dep = declare_dependency(link_with: messages_lib, sources: generated_headers,
  include_directories: proto_include, dependencies: [protobuf_c, base_dep])

rpc_external = [dependency('grpc'), dependency('libuv', version: '>=1.44')]
rpc_lib = static_library('sp_rpc', files('channel.c', 'core.c', 'pump.c', 'rpc.c', 'server.c'),
  dependencies: [messages_dep, rpc_external], gnu_symbol_visibility: 'hidden')
rpc_dep = declare_dependency(link_with: rpc_lib, dependencies: [messages_dep, rpc_external])

subdir('standard')
install_data(proto_files, install_dir: get_option('includedir') / 'shardplan/v1')

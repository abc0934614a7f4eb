# gRPC's own services, which only the daemon needs, and the schema that reflection serves.
standard_served = ['standard/health.proto', 'standard/reflection.proto']
standard_files = files('health.proto', 'outline.proto', 'reflection.proto')
standard_messages = custom_target('standard_messages', input: standard_files,
  output: ['health.pb-c.h', 'outline.pb-c.h', 'reflection.pb-c.h', 'health.pb-c.c',
    'outline.pb-c.c', 'reflection.pb-c.c'],
  command: [protoc, '--proto_path', proto_source_root, '--c_out', proto_build_root,
    standard_served, 'standard/outline.proto'])

schema = custom_target('schema', input: [proto_files, standard_files], output: 'schema.binpb',
  command: [protoc, '--proto_path', proto_source_root, '--include_imports',
    '--include_source_info', '--descriptor_set_out', '@OUTPUT@', proto_paths, standard_served])
schema_source = custom_target('schema_source', input: schema, output: 'schema.c', capture: true,
  command: [find_program('embed'), 'sp_schema', '@INPUT@'])

standard_lib = static_library('sp_standard', standard_messages, schema_source,
  dependencies: protobuf_c, include_directories: proto_include)
standard_dep = declare_dependency(link_with: standard_lib,
  sources: [standard_messages[0], standard_messages[1], standard_messages[2]])

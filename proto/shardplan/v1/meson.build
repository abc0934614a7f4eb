# Generated here, so that the headers are included as "shardplan/v1/NAME.pb-c.h".
proto_names = ['admin', 'analysis', 'chunk', 'cluster', 'graph', 'meta', 'pipeline', 'plan',
  'planner', 'route', 'solver', 'transfer']
proto_files = []
proto_paths = []
message_headers = []
message_sources = []
foreach name : proto_names
  proto_files += files(name + '.proto')
  proto_paths += 'shardplan/v1' / name + '.proto'
  message_headers += name + '.pb-c.h'
  message_sources += name + '.pb-c.c'
endforeach
messages = custom_target('messages', input: proto_files, output: message_headers + message_sources,
  command: [protoc, '--proto_path', proto_source_root, '--c_out', proto_build_root, proto_paths])
generated_headers = []
foreach index : range(proto_names.length())
  generated_headers += messages[index]
endforeach

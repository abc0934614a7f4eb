graph_decode_source = files('graph_decode.c', 'source_parse.c')
server_sources += [graph_decode_source,
  files('answer_graph.c', 'answer_op.c', 'describe.c', 'service.c')]
server_deps += dependency('libcrypto')

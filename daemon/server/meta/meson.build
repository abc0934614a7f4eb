graph_decode_source = files('graph_decode.c', 'source_parse.c')
server_sources += [graph_decode_source, files('service.c')]

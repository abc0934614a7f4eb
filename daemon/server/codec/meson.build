graph_decode_source = files('graph_decode.c', 'source_parse.c')
server_sources += graph_decode_source
server_sources += files('cluster_codec.c', 'experts_encode.c',
  'loops_decode.c', 'loops_encode.c', 'names_encode.c',
  'options.c', 'pipeline_encode.c', 'pipeline_read.c',
  'plan_decode.c', 'plan_encode.c', 'plan_read.c', 'program_codec.c',
  'strategy_encode.c', 'summary_encode.c', 'trace_encode.c')

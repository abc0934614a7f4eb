graph_sources = files('expr.c', 'size.c', 'size_parse.c', 'size_text.c', 'source.c',
  'symbols.c')

chunk_sources = files('candidates.c', 'chunk.c', 'cut.c', 'from_graph.c', 'obstacles.c', 'region.c',
  'search.c', 'trace.c')

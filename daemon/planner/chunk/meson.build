chunk_sources = files('candidates.c', 'chunk.c', 'cut.c', 'from_graph.c', 'memory.c', 'obstacles.c',
  'program.c', 'region.c', 'search.c', 'strides.c', 'temporaries.c', 'trace.c')

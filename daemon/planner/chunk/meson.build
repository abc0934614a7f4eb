chunk_sources = files('candidates.c', 'chunk.c', 'head.c', 'obstacles.c', 'region.c', 'search.c', 'trace.c')

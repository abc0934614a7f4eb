meta_sources = files('part.c', 'walk.c')

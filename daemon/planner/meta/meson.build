meta_sources = files('overload.c', 'part.c', 'walk.c')

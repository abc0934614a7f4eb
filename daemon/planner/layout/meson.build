layout_sources = files('cells.c', 'cut.c', 'indices.c', 'layout.c', 'lower.c', 'mesh.c', 'notation.c',
  'placements.c', 'route.c', 'traffic.c')

solve_sources += files('algebra.c', 'blend.c', 'cuts.c', 'eliminate.c', 'min_plus.c', 'mixture.c',
  'order.c', 'search.c')

solve_sources += files('algebra.c', 'blend.c', 'cuts.c', 'elimination.c', 'min_plus.c', 'mixture.c',
  'narrow.c', 'order.c')

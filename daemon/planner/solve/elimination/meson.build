solve_sources += files('algebra.c', 'blend.c', 'branching.c', 'cases.c', 'cuts.c', 'eliminate.c',
  'min_plus.c', 'mixture.c', 'order.c', 'oversized.c', 'pool.c', 'pricing.c', 'search.c',
  'tables.c')

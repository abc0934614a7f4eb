solve_sources += files('bound.c', 'branch.c', 'forest.c', 'kernels.c', 'merge.c',
  'polish.c', 'prices.c', 'prune.c', 'reduce.c', 'region.c', 'relaxation.c', 'rounding.c',
  'search.c', 'split.c', 'walk.c')
if host_machine.cpu_family() == 'x86_64'
  solve_sources += files('kernels_avx2.c', 'kernels_avx512.c')
endif

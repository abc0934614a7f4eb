solve_sources = files('bound.c', 'branch.c', 'crew.c', 'forest.c', 'import.c', 'kernels.c',
  'leanest.c', 'merge.c', 'model.c', 'polish.c', 'prices.c', 'problem.c', 'prune.c', 'reduce.c',
  'region.c', 'relaxation.c', 'rounding.c', 'search.c', 'solve.c', 'split.c', 'timeline.c', 'walk.c')
if host_machine.cpu_family() == 'x86_64'
  solve_sources += files('kernels_avx2.c', 'kernels_avx512.c')
endif
subdir('narrow')

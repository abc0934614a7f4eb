solve_sources = files('crew.c', 'import.c', 'leanest.c', 'model.c', 'problem.c', 'solve.c',
  'timeline.c')
subdir('elimination')
subdir('general')

solve_sources = files('import.c', 'leanest.c', 'model.c', 'problem.c', 'solve.c', 'timeline.c')
subdir('elimination')
subdir('general')

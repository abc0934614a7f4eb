subdir('planner')
subdir('server')

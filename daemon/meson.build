subdir('planner')
subdir('server')
subdir('packaging')

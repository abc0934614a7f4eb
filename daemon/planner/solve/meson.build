solve_sources = files()

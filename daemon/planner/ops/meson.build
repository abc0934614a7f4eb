ops_sources = files()

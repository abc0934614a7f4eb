chunk_sources = files()

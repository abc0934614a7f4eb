partition_sources = files()

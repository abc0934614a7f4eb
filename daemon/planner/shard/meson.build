shard_sources = files()

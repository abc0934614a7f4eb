shard_sources = files('shard.c')
subdir('strategy')
subdir('space')
subdir('search')

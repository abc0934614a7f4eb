summary_sources = files('work.c')

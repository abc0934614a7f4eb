program_sources = files('verify.c', 'verify_axis.c')

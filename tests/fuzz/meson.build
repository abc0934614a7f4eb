if not get_option('fuzzers')
  subdir_done()
endif

fuzzers = []
foreach name : ['archive', 'config', 'expression', 'layout', 'profile', 'request', 'safetensors']
  fuzzers += executable(name + '_fuzzer', 'fuzz.c', name + '_fuzzer.c',
    dependencies: name == 'safetensors' ? cli_dep : [server_dep, client_dep],
    link_args: '-fsanitize=fuzzer')
endforeach
alias_target('fuzzers', fuzzers)

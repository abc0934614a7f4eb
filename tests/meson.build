cmocka = dependency('cmocka')

foreach folder : ['support', 'base', 'planner/graph', 'planner/ops', 'planner/layout',
  'planner/solve', 'planner/shard', 'planner/program', 'planner/pipeline',
  'planner/chunk', 'planner/partition', 'proto', 'store', 'gpu',
  'null_gpu', 'server', 'client', 'client/graph', 'fuzz', 'bench']
  subdir(folder)
endforeach

# What the end-to-end tests run besides `programs`.
alias_target('probes', op_probe, probe_daemon, examples[0], examples[1])

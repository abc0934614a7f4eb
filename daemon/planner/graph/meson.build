graph_sources = files('blocks.c', 'build.c', 'build_arguments.c', 'build_attention.c', 'elements.c', 'masks.c',
  'build_calls.c', 'build_experts.c', 'build_finish.c',
  'build_routing.c', 'build_dense_experts.c', 'expert_costs.c', 'expert_steps.c', 'expert_width.c',
  'build_in_place.c', 'build_inputs.c', 'build_metas.c', 'build_names.c', 'build_numbers.c',
  'build_writes.c', 'call.c', 'expr.c', 'graph.c', 'guard_reduce.c', 'size.c', 'size_parse.c',
  'size_text.c', 'source.c', 'sublayers.c', 'symbols.c', 'written_attention.c')

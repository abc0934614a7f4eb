subdir('graph')
subdir('ops')
subdir('cost')
subdir('layout')
subdir('solve')
subdir('chunk')
subdir('partition')
subdir('program')
subdir('shard')
subdir('pipeline')
subdir('meta')
subdir('summary')

# One library, since its folders use each other: graphs hold rules, rules compute with sizes.
planner_lib = static_library('sp_planner', graph_sources, ops_sources, cost_sources,
  layout_sources, solve_sources, chunk_sources, partition_sources, program_sources, shard_sources,
  pipeline_sources, meta_sources, summary_sources,
  dependencies: base_dep, gnu_symbol_visibility: 'hidden')
planner_dep = declare_dependency(link_with: planner_lib, dependencies: base_dep)

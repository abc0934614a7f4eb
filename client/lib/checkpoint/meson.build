checkpoint_sources = files('assemble.c', 'checkpoint.c', 'job.c', 'paths.c', 'safetensors.c',
  'staging.c')
client_sources += checkpoint_sources

# For the Python client, so it must not link gRPC.
checkpoint_lib = shared_library('shardplan-checkpoint', 'live.c', checkpoint_sources,
  '../graph/json_tree.c', dependencies: messages_dep, gnu_symbol_visibility: 'hidden',
  soversion: 0, install: true, link_depends: 'exports.map',
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map')

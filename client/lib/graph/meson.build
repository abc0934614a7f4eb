graph_file_sources = files('archive.c', 'export.c', 'export_body.c', 'export_values.c',
  'graph_file.c', 'json_tree.c')
libzip = dependency('libzip')
client_sources += graph_file_sources
client_deps += libzip

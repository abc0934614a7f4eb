sqlite = dependency('sqlite3', version: '>=3.35')
store_lib = static_library('sp_store', files('blob.c', 'changes.c', 'database.c', 'reads.c', 'store.c'),
  dependencies: [base_dep, sqlite])
store_dep = declare_dependency(link_with: store_lib, dependencies: [base_dep, sqlite])

ops_sources = files(
  # The machinery.
  'arguments.c', 'builder.c', 'equation.c', 'infer.c', 'promotion.c', 'schema.c', 'table.c',
  'user.c',
  # The families of ops.
  'activations.c', 'attention.c', 'casts.c', 'convolutions.c', 'einsum.c', 'factories.c',
  'joins.c', 'lookups.c', 'losses.c', 'norms.c', 'pointwise.c', 'pooling.c', 'products.c',
  'queries.c', 'reductions.c', 'reshapes.c', 'rows.c', 'scatters.c', 'slices.c', 'views.c')

ops_sources = files(
  # The machinery.
  'arguments.c', 'builder.c', 'equation.c', 'infer.c', 'opaque.c',
  'attention_memory.c', 'promotion.c', 'schema.c',
  'routed.c', 'table.c', 'user.c',
  # The families of ops.
  'activations.c', 'attention.c', 'casts.c', 'comparisons.c', 'convolutions.c', 'distances.c',
  'einsum.c', 'factories.c', 'joins.c', 'lookups.c', 'losses.c', 'matrices.c', 'norms.c',
  'pointwise.c', 'pooling.c', 'products.c', 'queries.c', 'recurrent.c', 'reductions.c',
  'reshapes.c', 'rows.c', 'scatters.c', 'selections.c', 'slices.c', 'spectra.c', 'views.c')

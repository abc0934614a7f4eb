"""`step` and `evaluate`: a whole batch, in as many microbatches as the plan says."""

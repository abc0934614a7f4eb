"""What `shardplan plan hf:NAME` runs to get a graph of a transformers model."""

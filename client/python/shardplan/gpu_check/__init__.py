"""`python -m shardplan.gpu_check`: holds shardplan to this machine's GPUs."""

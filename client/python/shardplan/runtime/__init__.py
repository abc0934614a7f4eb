"""Runs a plan's program on one rank's shards."""

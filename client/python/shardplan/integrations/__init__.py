"""Sharded models in the libraries that people train with, none of which is required."""

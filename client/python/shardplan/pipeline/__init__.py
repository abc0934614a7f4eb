"""Runs a plan that has a pipeline. pipeline.proto defines stages and chunks."""

"""Saving and loading, between any layouts. docs/checkpoints.md describes the format."""

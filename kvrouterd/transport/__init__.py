"""Moves bytes between nodes. Nothing outside this package imports UCX."""

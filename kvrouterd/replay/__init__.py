"""Runs a request trace through the real store, index and routing, without page bytes."""

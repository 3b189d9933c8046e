"""Loads, stores, lookups and handoffs while they are in flight."""

"""A node's pages: space, claims, tiers and recovery. Nothing else in the node uses the store.

The rest of the node names pages by row, and may use a row only while it has a claim on it.
"""

from kvrouterd.store.budgets import Region
from kvrouterd.store.shelf import ABSENT, Shelf

__all__ = ["ABSENT", "Region", "Shelf"]

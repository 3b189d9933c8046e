"""The weights with which a router scores nodes, and their defaults."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Weights:
    engine: float = 1.5
    """The worth of 512 tokens in the engine's own cache."""
    host: float = 1.0
    """The worth of 512 tokens that are only in the node's memory."""
    load: float = 2.0
    """The cost of each request that a node is busy with."""
    distance: float = 4.0
    """In choosing a source: how many requests of load each step from host to zone to beyond is worth."""
    disk: float = 0.5
    """The worth of 512 tokens that are only on the node's disk."""

"""The parts of a node that serve loads, for clients and for control calls alike."""

from dataclasses import dataclass

from kvrouterd.node.allocations import Allocations
from kvrouterd.node.context import NodeContext
from kvrouterd.node.fetcher import Fetcher
from kvrouterd.node.locator import Locator


@dataclass(frozen=True)
class Services:
    node: NodeContext
    fetcher: Fetcher
    locator: Locator
    allocations: Allocations

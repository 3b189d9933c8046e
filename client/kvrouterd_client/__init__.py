"""The client of a kvrouterd node. The public API is the names here, `distributed` and `connectors`."""

from kvrouterd_client._api.allocation import Allocation
from kvrouterd_client._api.cache import Cache
from kvrouterd_client._api.client import Client
from kvrouterd_client._api.router_client import RouterClient
from kvrouterd_client._api.transfer import Claim, Load, Store, Transfer
from kvrouterd_client._layout.footprint import Footprint
from kvrouterd_client._layout.group import Group
from kvrouterd_client._protocol.credentials import Credentials
from kvrouterd_client._protocol.engines import HashRecipe
from kvrouterd_client._protocol.hashing import page_hashes
from kvrouterd_client._protocol.results import ControlResult, LookupResult, Result, Status, TakeResult
from kvrouterd_client._protocol.routing import Match, NodePrefix, Route
from kvrouterd_client._protocol.tracing import continue_trace
from kvrouterd_client._protocol.version import __version__

__all__ = [
    "Allocation",
    "Cache",
    "Claim",
    "Client",
    "ControlResult",
    "Credentials",
    "Footprint",
    "Group",
    "HashRecipe",
    "Load",
    "LookupResult",
    "Match",
    "NodePrefix",
    "Result",
    "Route",
    "RouterClient",
    "Status",
    "Store",
    "TakeResult",
    "Transfer",
    "__version__",
    "continue_trace",
    "page_hashes",
]

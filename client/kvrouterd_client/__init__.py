"""The client of a kvrouterd node. The public API is the names here, `distributed` and `connectors`."""

from kvrouterd_client._allocation import Allocation
from kvrouterd_client._cache import Cache
from kvrouterd_client._capacity import Footprint
from kvrouterd_client._client import Client
from kvrouterd_client._credentials import Credentials
from kvrouterd_client._group import Group
from kvrouterd_client._hashing import page_hashes
from kvrouterd_client._results import ControlResult, LookupResult, Result, Status, TakeResult
from kvrouterd_client._routing import Match, NodePrefix, Route, RouterClient
from kvrouterd_client._transfer import Claim, Load, Store, Transfer
from kvrouterd_client._version import __version__

__all__ = [
    "Allocation",
    "Cache",
    "Claim",
    "Client",
    "ControlResult",
    "Credentials",
    "Footprint",
    "Group",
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
    "page_hashes",
]

"""The client of a kvrouterd node. The names here and in `connectors` are the whole public API."""

from kvrouterd_client._cache import Cache
from kvrouterd_client._client import Client
from kvrouterd_client._hashing import page_hashes
from kvrouterd_client._results import Result, Status
from kvrouterd_client._transfer import Load, Transfer
from kvrouterd_client._version import __version__

__all__ = ["Cache", "Client", "Load", "Result", "Status", "Transfer", "__version__", "page_hashes"]

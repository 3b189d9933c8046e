"""The object store that all nodes share: its objects' format, and the calls that reach it."""

from importlib.util import find_spec

from kvrouterd.errors import StartupError

OBJECT_STORE_FIX = (
    "Check that the store runs and has room, the bucket's name, and the node's AWS_* variables."
)


def check_installed() -> None:
    if not (find_spec("obstore") and find_spec("zstandard")):
        raise StartupError("--object-store needs an extra: pip install 'kvrouterd[object-store]'")

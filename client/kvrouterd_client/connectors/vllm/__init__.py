"""vLLM's KV connector, `KvrouterdConnector`, and its secondary offloading tier, `KvrouterdTier`."""

from importlib import import_module
from typing import Any

_MODULES = {"KvrouterdConnector": "_connector", "KvrouterdTier": "_tier"}


def __getattr__(name: str) -> Any:
    # On demand, so that a change in one of vLLM's interfaces cannot break the other's plug-in.
    if name not in _MODULES:
        raise AttributeError(f"{__name__} has {' and '.join(_MODULES)}, but no {name}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

"""What vLLM knows and does not pass to a plug-in, such as the other connectors under a MultiConnector."""

import inspect
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import multi_connector

# These answer `do_remote_decode`. vLLM's engine stops if two connectors answer one request.
_HANDOFF_CONNECTORS = ("Nixl", "MooncakeConnector", "MoRIIO")


def callers_variable(name: str, kind: type) -> Any:
    """The value in the nearest caller that has one, or None."""
    frame = inspect.currentframe()
    while frame:
        if isinstance(value := frame.f_locals.get(name), kind):
            return value
        frame = frame.f_back
    return None


def register_by_name(connector: type) -> None:
    """MultiConnector finds the class of a connector's statistics by name alone."""
    try:
        KVConnectorFactory.get_connector_class_by_name(connector.__name__)
    except ValueError:
        KVConnectorFactory.register_connector(connector.__name__, connector.__module__, connector.__name__)


def outer_transfer_config(own: Any) -> Any:
    """The config of the MultiConnector that is building this connector, or else `own`."""
    parent = callers_variable("self", multi_connector.MultiConnector)
    return parent._kv_transfer_config if parent else own


def leaves_handoffs_to_another(outer: Any) -> bool:
    """Raises ValueError if this release of vLLM cannot run the two side by side."""
    names = [each["kv_connector"] for each in outer.kv_connector_extra_config.get("connectors", ())]
    others = [name for name in names if name.startswith(_HANDOFF_CONNECTORS)]
    if others and not hasattr(multi_connector, "MultiKVConnectorHandshakeMetadata"):
        raise ValueError(
            f"kvrouterd's connector beside {others[0]} needs vLLM 0.35: "
            "this MultiConnector passes on the handshake of only one connector"
        )
    return bool(others)

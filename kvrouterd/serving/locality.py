"""How far apart two nodes are, by their labels."""

from kvrouterd_client._protocol.generated import router_pb2


def distance(one: router_pb2.Node, other: router_pb2.Node) -> int:
    """0 on one host, 1 in one zone, otherwise 2."""
    return 0 if one.host and one.host == other.host else 1 if one.zone and one.zone == other.zone else 2

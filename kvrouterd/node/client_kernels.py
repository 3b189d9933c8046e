"""Which kernels each connected client checks and copies pages with."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrouterd_client._protocol.generated import engine_pb2
from kvrouterd_client._protocol.generated.status_pb2 import GetStatusResponse

# A client's own words never become a label, so that it cannot add series without limit.
_KNOWN = ("avx512", "avx2", "neon", "portable", "numpy", "triton", "torch")
_UNKNOWN = "unknown"


class ClientKernels(Collector):
    """Keeps each session's report, for the status and a metric."""

    def __init__(self) -> None:
        self.by_session: dict[object, GetStatusResponse.Client] = {}

    def report(self, session: object, kernels: engine_pb2.Kernels) -> None:
        given = set(kernels.names)
        names = [name for name in _KNOWN if name in given]
        if not given or len(names) < len(given):
            names.append(_UNKNOWN)
        self.by_session[session] = GetStatusResponse.Client(process_id=kernels.process_id, kernels=names)

    def forget(self, session: object) -> None:
        del self.by_session[session]

    def collect(self) -> Iterator[Metric]:
        metric = GaugeMetricFamily(
            "kvrouterd_client_kernels", "Connected clients that copy with each kernel.", labels=["kernel"]
        )
        for name in (*_KNOWN, _UNKNOWN):
            metric.add_metric([name], sum(name in client.kernels for client in self.by_session.values()))
        yield metric

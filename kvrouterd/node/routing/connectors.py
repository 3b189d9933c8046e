"""What this node's connectors have said of their engines."""

from collections.abc import Mapping

from kvrouterd_client._protocol.engines import check_report
from kvrouterd_client._protocol.generated import common_pb2
from kvrouterd_client._protocol.generated.status_pb2 import ListEnginesResponse


class Connectors:
    """Each session's latest report. The newest comes last."""

    def __init__(self, load_by_session: Mapping[object, float]) -> None:
        self._load_by_session = load_by_session
        self._reports: dict[object, common_pb2.EngineReport] = {}

    def report(self, session: object, report: common_pb2.EngineReport) -> None:
        check_report(report)
        self.forget(session)
        # Copied, since a submessage keeps its whole request in memory.
        self._reports[session] = common_pb2.EngineReport.FromString(report.SerializeToString())

    def forget(self, session: object) -> None:
        self._reports.pop(session, None)

    def listed(self) -> list[ListEnginesResponse.Connector]:
        return [
            ListEnginesResponse.Connector(
                report=report, busy_requests=int(self._load_by_session.get(session, 0))
            )
            for session, report in self._reports.items()
        ]

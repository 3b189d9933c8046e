"""What the gateway knows of an engine's server, and of each of its data-parallel ranks."""

from dataclasses import dataclass, field

from kvrouterd.gateway.backlog import Backlog
from kvrouterd.serving.models import names_for
from kvrouterd.serving.recipes import Adapter
from kvrouterd_client._protocol.generated.common_pb2 import EngineReport


def names_of(report: EngineReport) -> set[str]:
    return names_for(report.model, report.served_names)


@dataclass(eq=False)
class Server:
    """One URL, as its own answers describe it."""

    url: str
    # Why it gets no requests. Empty while it is healthy.
    failure: str = "it has not answered yet"
    # As its /v1/models names its owner, such as "vllm" or "sglang".
    kind: str = ""
    # Empty if it will not list them without a key.
    models: list[str] = field(default_factory=list)
    adapters: dict[str, Adapter] = field(default_factory=dict)
    # Where it loaded its models from, as it lists them.
    roots: list[str] = field(default_factory=list)
    # None while that is not known. The second is the one under which the probe found its pages.
    tenant: str | None = None
    probed_tenant: str | None = None
    # Its latest replies that were server errors, and until when it is used only as a last resort.
    errors_in_a_row: int = 0
    resting_until_s: float = 0.0
    # By data-parallel rank.
    engines: dict[int, "Engine"] = field(default_factory=dict)

    def could_be(self, report: EngineReport) -> bool:
        """Offline, vLLM's scheduler knows its model by a path, while its server lists the hub id."""
        return not (report.served_names and self.models) or not names_of(report).isdisjoint(
            self.models + self.roots
        )


@dataclass(eq=False)
class Engine:
    """The unit of routing: a server, or one of its data-parallel ranks."""

    server: Server
    rank: int
    role: str = ""
    # Which of its node's roles the probe has shown it to have.
    probed_role: str = ""
    # The address of its node, if that is known.
    node: str = ""
    # An operator has taken that node out of routing.
    is_drained: bool = False
    # From its connector. `candidates` has every report that could be its own, until the probe has told.
    report: EngineReport | None = None
    candidates: list[EngineReport] = field(default_factory=list)
    # Why its hashes cannot be computed, and why the probe did not find its pages.
    recipe_failure: str = "no connector has reported a hash recipe"
    probe_failure: str = ""
    # Its number among its node's event sources, and why that source does not work.
    event_number: int = 0
    source_failure: str = "its node follows no events"
    events_missed_probe: bool = False
    backlog: Backlog = field(default_factory=Backlog)
    # Those that its connector reports beyond this gateway's own.
    other_requests: int = 0
    chosen_at_s: float = 0.0
    # An engine leaves the count out of a reply when it is 0, and always unless it was told to report it.
    reports_cached_tokens: bool = False

    @property
    def name(self) -> str:
        return f"{self.server.url}#{self.rank}" if len(self.server.engines) > 1 else self.server.url

    @property
    def event_failure(self) -> str:
        """Why its events cannot be used. Empty if they can."""
        return self.source_failure or self.events_missed_probe * "its events did not show the probe's pages"

    @property
    def headers(self) -> dict[str, str]:
        return {"x-data-parallel-rank": str(self.rank)} if len(self.server.engines) > 1 else {}

    @property
    def models(self) -> list[str]:
        """Empty if it may serve any."""
        return self.server.models or (list(self.report.served_names) if self.report else [])

    def serves(self, model: str) -> bool:
        # SGLang names an adapter as "base:adapter".
        base = model.partition(":")[0] if self.server.kind == "sglang" else model
        return not (model and self.models) or model in self.models or base in self.models

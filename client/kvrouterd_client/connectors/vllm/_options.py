"""What the connector and the tier share: options, hints, revisions, and caches that follow the revision."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from kvrouterd_client import Client
from kvrouterd_client.connectors._core import Settings
from kvrouterd_client.connectors._core_keys import hint_text
from kvrouterd_client.connectors._core_namespace import Namespace

log = logging.getLogger("kvrouterd_client")

Caches = TypeVar("Caches")

# A node limits the registrations of one client, and a training loop may update weights for weeks.
_REVISIONS_PER_CLIENT = 16
# In `kv_transfer_params`: Dynamo's key, its earlier key, and the name of vLLM's typed field.
_HINT_KEYS = ("kv_hint", "router_hint", "kv_hints")


@dataclass(frozen=True)
class Options:
    settings: Settings
    revision_file: Path | None = None
    hisparse: bool = False

    @classmethod
    def parse(cls, options: Mapping[str, Any], ignore: Collection[str] = ()) -> "Options":
        settings = Settings.parse(options, ignore=[*ignore, "revision_file", "hisparse"])
        if not isinstance(hisparse := options.get("hisparse", False), bool):
            raise ValueError(f"the kvrouterd option 'hisparse' must be true or false, not {hisparse!r}")
        if (path := options.get("revision_file")) is None:
            return cls(settings, hisparse=hisparse)
        if not isinstance(path, str) or settings.revision:
            raise ValueError("the kvrouterd option 'revision_file' must be a path, in place of 'revision'")
        try:
            return cls(replace(settings, revision=_read_revision(Path(path))), Path(path), hisparse)
        except (OSError, ValueError) as error:
            raise ValueError(f"kvrouterd cannot read its 'revision_file': {error}") from None

    def after_update(self, namespace: Namespace) -> Namespace:
        """The namespace of new weights: under the operator's revision, or else under a random one."""
        try:
            version = _read_revision(self.revision_file) if self.revision_file else None
        except (OSError, ValueError) as error:
            log.warning("kvrouterd cannot read its 'revision_file': %s", error)
            version = None
        namespace = namespace.after_update(version)
        log.info("vLLM reset its caches, so kvrouterd now uses the pages of %s", namespace.model)
        return namespace


def _read_revision(path: Path) -> str:
    if not (revision := path.read_text().strip()):
        raise ValueError(f"{path} is empty")
    return revision


def hint_of(request: Any) -> str | None:
    """vLLM's HTTP server has no field for typed hints, so they may also come in `kv_transfer_params`."""
    if request.kv_hints is not None:
        return hint_text(request.kv_hints)
    params = transfer_params(request)
    return next((hint_text(params[key]) for key in _HINT_KEYS if params.get(key) is not None), None)


def transfer_params(request: Any) -> Mapping[str, Any]:
    return request.kv_transfer_params if isinstance(request.kv_transfer_params, Mapping) else {}


class Registrations(Generic[Caches]):
    """A client, and what `register` made of it for the latest namespace."""

    def __init__(
        self, settings: Settings, namespace: Namespace, register: Callable[[Client, Namespace], Caches]
    ) -> None:
        self._settings, self._register, self._revisions = settings, register, 1
        self.client, self.namespace = settings.connect(), namespace
        self.caches = register(self.client, namespace)
        self._engine: dict[str, Any] = {}
        self._requests = 0

    def describe_engine(self, **facts: Any) -> None:
        """Takes the arguments of `report_engine`, which is called now and for each later revision."""
        self._engine = facts
        self.client.report_engine(model=self.namespace.model, tenant=self.namespace.tenant, **facts)

    def report_load(self, requests: int) -> None:
        if requests != self._requests:
            self._requests = requests
            self.client.report_load(requests)

    def use(self, namespace: Namespace) -> None:
        if namespace == self.namespace:
            return
        self._revisions += 1
        earlier = self.client
        if not self._revisions % _REVISIONS_PER_CLIENT:
            self.client = self._settings.connect()
            self.client.report_load(self._requests)
        self.namespace, self.caches = namespace, self._register(self.client, namespace)
        if self._engine:
            self.describe_engine(**self._engine)
        # Last, so that the node is never without the engine's report.
        if earlier is not self.client:
            earlier.close()

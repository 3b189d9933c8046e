from kvrouterd_client._protocol.generated import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ListNodesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListNodesResponse(_message.Message):
    __slots__ = ("nodes", "warming_up", "refused_hosts")
    class RefusedHostsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NODES_FIELD_NUMBER: _ClassVar[int]
    WARMING_UP_FIELD_NUMBER: _ClassVar[int]
    REFUSED_HOSTS_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    warming_up: bool
    refused_hosts: _containers.ScalarMap[str, str]
    def __init__(self, nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., warming_up: bool = ..., refused_hosts: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ("incarnation", "address", "host", "zone", "engine_url", "engine_model")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    ZONE_FIELD_NUMBER: _ClassVar[int]
    ENGINE_URL_FIELD_NUMBER: _ClassVar[int]
    ENGINE_MODEL_FIELD_NUMBER: _ClassVar[int]
    incarnation: int
    address: str
    host: str
    zone: str
    engine_url: str
    engine_model: str
    def __init__(self, incarnation: _Optional[int] = ..., address: _Optional[str] = ..., host: _Optional[str] = ..., zone: _Optional[str] = ..., engine_url: _Optional[str] = ..., engine_model: _Optional[str] = ...) -> None: ...

class InventoryRequest(_message.Message):
    __slots__ = ("sequence", "node", "protocol_version", "changes", "namespaces", "load", "more_snapshot", "engines_are_down")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    MORE_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    ENGINES_ARE_DOWN_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    node: Node
    protocol_version: int
    changes: _containers.RepeatedCompositeFieldContainer[Change]
    namespaces: _containers.RepeatedCompositeFieldContainer[_common_pb2.Identity]
    load: float
    more_snapshot: bool
    engines_are_down: bool
    def __init__(self, sequence: _Optional[int] = ..., node: _Optional[_Union[Node, _Mapping]] = ..., protocol_version: _Optional[int] = ..., changes: _Optional[_Iterable[_Union[Change, _Mapping]]] = ..., namespaces: _Optional[_Iterable[_Union[_common_pb2.Identity, _Mapping]]] = ..., load: _Optional[float] = ..., more_snapshot: bool = ..., engines_are_down: bool = ...) -> None: ...

class Change(_message.Message):
    __slots__ = ("shard", "tier", "added", "removed")
    SHARD_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    ADDED_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    shard: _common_pb2.Shard
    tier: _common_pb2.Tier
    added: bytes
    removed: bytes
    def __init__(self, shard: _Optional[_Union[_common_pb2.Shard, _Mapping]] = ..., tier: _Optional[_Union[_common_pb2.Tier, str]] = ..., added: _Optional[bytes] = ..., removed: _Optional[bytes] = ...) -> None: ...

class InventoryResponse(_message.Message):
    __slots__ = ("heartbeat_ms", "index_id", "report_interval_ms")
    HEARTBEAT_MS_FIELD_NUMBER: _ClassVar[int]
    INDEX_ID_FIELD_NUMBER: _ClassVar[int]
    REPORT_INTERVAL_MS_FIELD_NUMBER: _ClassVar[int]
    heartbeat_ms: int
    index_id: bytes
    report_interval_ms: int
    def __init__(self, heartbeat_ms: _Optional[int] = ..., index_id: _Optional[bytes] = ..., report_interval_ms: _Optional[int] = ...) -> None: ...

class LocateRequest(_message.Message):
    __slots__ = ("queries", "wants_tcp")
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    WANTS_TCP_FIELD_NUMBER: _ClassVar[int]
    queries: _containers.RepeatedCompositeFieldContainer[Query]
    wants_tcp: bool
    def __init__(self, queries: _Optional[_Iterable[_Union[Query, _Mapping]]] = ..., wants_tcp: bool = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("keys", "family", "probes")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    FAMILY_FIELD_NUMBER: _ClassVar[int]
    PROBES_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    family: bytes
    probes: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, keys: _Optional[bytes] = ..., family: _Optional[bytes] = ..., probes: _Optional[_Iterable[bytes]] = ...) -> None: ...

class LocateResponse(_message.Message):
    __slots__ = ("answers", "warming_up", "tcp_port", "tcp_key")
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    WARMING_UP_FIELD_NUMBER: _ClassVar[int]
    TCP_PORT_FIELD_NUMBER: _ClassVar[int]
    TCP_KEY_FIELD_NUMBER: _ClassVar[int]
    answers: _containers.RepeatedCompositeFieldContainer[Holdings]
    warming_up: bool
    tcp_port: int
    tcp_key: bytes
    def __init__(self, answers: _Optional[_Iterable[_Union[Holdings, _Mapping]]] = ..., warming_up: bool = ..., tcp_port: _Optional[int] = ..., tcp_key: _Optional[bytes] = ...) -> None: ...

class Holdings(_message.Message):
    __slots__ = ("holdings", "rival")
    HOLDINGS_FIELD_NUMBER: _ClassVar[int]
    RIVAL_FIELD_NUMBER: _ClassVar[int]
    holdings: _containers.RepeatedCompositeFieldContainer[Holding]
    rival: _common_pb2.Identity
    def __init__(self, holdings: _Optional[_Iterable[_Union[Holding, _Mapping]]] = ..., rival: _Optional[_Union[_common_pb2.Identity, _Mapping]] = ...) -> None: ...

class Holding(_message.Message):
    __slots__ = ("node", "shard", "tier", "runs")
    NODE_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    node: Node
    shard: _common_pb2.Shard
    tier: _common_pb2.Tier
    runs: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, node: _Optional[_Union[Node, _Mapping]] = ..., shard: _Optional[_Union[_common_pb2.Shard, _Mapping]] = ..., tier: _Optional[_Union[_common_pb2.Tier, str]] = ..., runs: _Optional[_Iterable[int]] = ...) -> None: ...

class Prompt(_message.Message):
    __slots__ = ("model", "tenant", "hashes", "candidates", "page_tokens", "event_hashes")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    HASHES_FIELD_NUMBER: _ClassVar[int]
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EVENT_HASHES_FIELD_NUMBER: _ClassVar[int]
    model: str
    tenant: str
    hashes: _common_pb2.PageHashes
    candidates: _containers.RepeatedScalarFieldContainer[str]
    page_tokens: int
    event_hashes: _common_pb2.PageHashes
    def __init__(self, model: _Optional[str] = ..., tenant: _Optional[str] = ..., hashes: _Optional[_Union[_common_pb2.PageHashes, _Mapping]] = ..., candidates: _Optional[_Iterable[str]] = ..., page_tokens: _Optional[int] = ..., event_hashes: _Optional[_Union[_common_pb2.PageHashes, _Mapping]] = ...) -> None: ...

class MatchRequest(_message.Message):
    __slots__ = ("queries",)
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    queries: _containers.RepeatedCompositeFieldContainer[Prompt]
    def __init__(self, queries: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ...) -> None: ...

class MatchResponse(_message.Message):
    __slots__ = ("answers", "warming_up")
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    WARMING_UP_FIELD_NUMBER: _ClassVar[int]
    answers: _containers.RepeatedCompositeFieldContainer[Prefixes]
    warming_up: bool
    def __init__(self, answers: _Optional[_Iterable[_Union[Prefixes, _Mapping]]] = ..., warming_up: bool = ...) -> None: ...

class Prefixes(_message.Message):
    __slots__ = ("fleet_pages", "prefixes", "engine_prefixes")
    FLEET_PAGES_FIELD_NUMBER: _ClassVar[int]
    PREFIXES_FIELD_NUMBER: _ClassVar[int]
    ENGINE_PREFIXES_FIELD_NUMBER: _ClassVar[int]
    fleet_pages: int
    prefixes: _containers.RepeatedCompositeFieldContainer[Prefix]
    engine_prefixes: _containers.RepeatedCompositeFieldContainer[EnginePrefix]
    def __init__(self, fleet_pages: _Optional[int] = ..., prefixes: _Optional[_Iterable[_Union[Prefix, _Mapping]]] = ..., engine_prefixes: _Optional[_Iterable[_Union[EnginePrefix, _Mapping]]] = ...) -> None: ...

class EnginePrefix(_message.Message):
    __slots__ = ("nodes", "number", "pages")
    NODES_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedScalarFieldContainer[str]
    number: int
    pages: int
    def __init__(self, nodes: _Optional[_Iterable[str]] = ..., number: _Optional[int] = ..., pages: _Optional[int] = ...) -> None: ...

class Prefix(_message.Message):
    __slots__ = ("nodes", "engine_pages", "host_pages", "held_pages", "gpu_pages", "disk_pages")
    NODES_FIELD_NUMBER: _ClassVar[int]
    ENGINE_PAGES_FIELD_NUMBER: _ClassVar[int]
    HOST_PAGES_FIELD_NUMBER: _ClassVar[int]
    HELD_PAGES_FIELD_NUMBER: _ClassVar[int]
    GPU_PAGES_FIELD_NUMBER: _ClassVar[int]
    DISK_PAGES_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedScalarFieldContainer[str]
    engine_pages: int
    host_pages: int
    held_pages: int
    gpu_pages: int
    disk_pages: int
    def __init__(self, nodes: _Optional[_Iterable[str]] = ..., engine_pages: _Optional[int] = ..., host_pages: _Optional[int] = ..., held_pages: _Optional[int] = ..., gpu_pages: _Optional[int] = ..., disk_pages: _Optional[int] = ...) -> None: ...

class RouteRequest(_message.Message):
    __slots__ = ("queries",)
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    queries: _containers.RepeatedCompositeFieldContainer[Prompt]
    def __init__(self, queries: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ...) -> None: ...

class RouteResponse(_message.Message):
    __slots__ = ("answers", "warming_up")
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    WARMING_UP_FIELD_NUMBER: _ClassVar[int]
    answers: _containers.RepeatedCompositeFieldContainer[Decision]
    warming_up: bool
    def __init__(self, answers: _Optional[_Iterable[_Union[Decision, _Mapping]]] = ..., warming_up: bool = ...) -> None: ...

class Decision(_message.Message):
    __slots__ = ("node", "engine_url", "prefix_pages", "cached_pages", "hint_json")
    NODE_FIELD_NUMBER: _ClassVar[int]
    ENGINE_URL_FIELD_NUMBER: _ClassVar[int]
    PREFIX_PAGES_FIELD_NUMBER: _ClassVar[int]
    CACHED_PAGES_FIELD_NUMBER: _ClassVar[int]
    HINT_JSON_FIELD_NUMBER: _ClassVar[int]
    node: str
    engine_url: str
    prefix_pages: int
    cached_pages: int
    hint_json: str
    def __init__(self, node: _Optional[str] = ..., engine_url: _Optional[str] = ..., prefix_pages: _Optional[int] = ..., cached_pages: _Optional[int] = ..., hint_json: _Optional[str] = ...) -> None: ...

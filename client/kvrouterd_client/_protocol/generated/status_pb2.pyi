from kvrouterd_client._protocol.generated import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ListEnginesRequest(_message.Message):
    __slots__ = ("gateway",)
    GATEWAY_FIELD_NUMBER: _ClassVar[int]
    gateway: GatewayStatus
    def __init__(self, gateway: _Optional[_Union[GatewayStatus, _Mapping]] = ...) -> None: ...

class GatewayStatus(_message.Message):
    __slots__ = ("address", "engines", "healthy_engines", "problems")
    class Problem(_message.Message):
        __slots__ = ("kind", "what", "fix")
        KIND_FIELD_NUMBER: _ClassVar[int]
        WHAT_FIELD_NUMBER: _ClassVar[int]
        FIX_FIELD_NUMBER: _ClassVar[int]
        kind: str
        what: str
        fix: str
        def __init__(self, kind: _Optional[str] = ..., what: _Optional[str] = ..., fix: _Optional[str] = ...) -> None: ...
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    ENGINES_FIELD_NUMBER: _ClassVar[int]
    HEALTHY_ENGINES_FIELD_NUMBER: _ClassVar[int]
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    address: str
    engines: int
    healthy_engines: int
    problems: _containers.RepeatedCompositeFieldContainer[GatewayStatus.Problem]
    def __init__(self, address: _Optional[str] = ..., engines: _Optional[int] = ..., healthy_engines: _Optional[int] = ..., problems: _Optional[_Iterable[_Union[GatewayStatus.Problem, _Mapping]]] = ...) -> None: ...

class ListEnginesResponse(_message.Message):
    __slots__ = ("engine_urls", "connectors", "event_sources", "drained")
    class Connector(_message.Message):
        __slots__ = ("report", "busy_requests")
        REPORT_FIELD_NUMBER: _ClassVar[int]
        BUSY_REQUESTS_FIELD_NUMBER: _ClassVar[int]
        report: _common_pb2.EngineReport
        busy_requests: int
        def __init__(self, report: _Optional[_Union[_common_pb2.EngineReport, _Mapping]] = ..., busy_requests: _Optional[int] = ...) -> None: ...
    class EventSource(_message.Message):
        __slots__ = ("engine_url", "rank", "number", "failure")
        ENGINE_URL_FIELD_NUMBER: _ClassVar[int]
        RANK_FIELD_NUMBER: _ClassVar[int]
        NUMBER_FIELD_NUMBER: _ClassVar[int]
        FAILURE_FIELD_NUMBER: _ClassVar[int]
        engine_url: str
        rank: int
        number: int
        failure: str
        def __init__(self, engine_url: _Optional[str] = ..., rank: _Optional[int] = ..., number: _Optional[int] = ..., failure: _Optional[str] = ...) -> None: ...
    ENGINE_URLS_FIELD_NUMBER: _ClassVar[int]
    CONNECTORS_FIELD_NUMBER: _ClassVar[int]
    EVENT_SOURCES_FIELD_NUMBER: _ClassVar[int]
    DRAINED_FIELD_NUMBER: _ClassVar[int]
    engine_urls: _containers.RepeatedScalarFieldContainer[str]
    connectors: _containers.RepeatedCompositeFieldContainer[ListEnginesResponse.Connector]
    event_sources: _containers.RepeatedCompositeFieldContainer[ListEnginesResponse.EventSource]
    drained: bool
    def __init__(self, engine_urls: _Optional[_Iterable[str]] = ..., connectors: _Optional[_Iterable[_Union[ListEnginesResponse.Connector, _Mapping]]] = ..., event_sources: _Optional[_Iterable[_Union[ListEnginesResponse.EventSource, _Mapping]]] = ..., drained: bool = ...) -> None: ...

class GetStatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetStatusResponse(_message.Message):
    __slots__ = ("address", "version", "uptime_seconds", "rdma_ports", "clients", "pools", "namespaces", "peers", "routers", "lookup_pages", "load_pages", "transfer_bytes", "stores", "checksum_failures", "peer_failures", "link_failures", "client_kernels", "devices", "host_pool_numa_nodes", "gateways", "engine_pages", "recent_engine_pages", "engines", "quotas", "drained", "awaits_clients", "problems", "object_store_bytes", "object_store_pages")
    class Pool(_message.Message):
        __slots__ = ("tier", "capacity_bytes", "used_bytes", "pages", "evicted_pages")
        TIER_FIELD_NUMBER: _ClassVar[int]
        CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
        USED_BYTES_FIELD_NUMBER: _ClassVar[int]
        PAGES_FIELD_NUMBER: _ClassVar[int]
        EVICTED_PAGES_FIELD_NUMBER: _ClassVar[int]
        tier: str
        capacity_bytes: int
        used_bytes: int
        pages: int
        evicted_pages: int
        def __init__(self, tier: _Optional[str] = ..., capacity_bytes: _Optional[int] = ..., used_bytes: _Optional[int] = ..., pages: _Optional[int] = ..., evicted_pages: _Optional[int] = ...) -> None: ...
    class Namespace(_message.Message):
        __slots__ = ("identity", "pages", "size_bytes", "pinned_bytes", "tokens", "served_names", "clients")
        class IdentityEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        IDENTITY_FIELD_NUMBER: _ClassVar[int]
        PAGES_FIELD_NUMBER: _ClassVar[int]
        SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
        PINNED_BYTES_FIELD_NUMBER: _ClassVar[int]
        TOKENS_FIELD_NUMBER: _ClassVar[int]
        SERVED_NAMES_FIELD_NUMBER: _ClassVar[int]
        CLIENTS_FIELD_NUMBER: _ClassVar[int]
        identity: _containers.ScalarMap[str, str]
        pages: int
        size_bytes: int
        pinned_bytes: int
        tokens: int
        served_names: _containers.RepeatedScalarFieldContainer[str]
        clients: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, identity: _Optional[_Mapping[str, str]] = ..., pages: _Optional[int] = ..., size_bytes: _Optional[int] = ..., pinned_bytes: _Optional[int] = ..., tokens: _Optional[int] = ..., served_names: _Optional[_Iterable[str]] = ..., clients: _Optional[_Iterable[int]] = ...) -> None: ...
    class Engine(_message.Message):
        __slots__ = ("model", "tenant", "recipe")
        class RecipeEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        MODEL_FIELD_NUMBER: _ClassVar[int]
        TENANT_FIELD_NUMBER: _ClassVar[int]
        RECIPE_FIELD_NUMBER: _ClassVar[int]
        model: str
        tenant: str
        recipe: _containers.ScalarMap[str, str]
        def __init__(self, model: _Optional[str] = ..., tenant: _Optional[str] = ..., recipe: _Optional[_Mapping[str, str]] = ...) -> None: ...
    class Quota(_message.Message):
        __slots__ = ("tenant", "limit_bytes", "used_bytes")
        TENANT_FIELD_NUMBER: _ClassVar[int]
        LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
        USED_BYTES_FIELD_NUMBER: _ClassVar[int]
        tenant: str
        limit_bytes: int
        used_bytes: int
        def __init__(self, tenant: _Optional[str] = ..., limit_bytes: _Optional[int] = ..., used_bytes: _Optional[int] = ...) -> None: ...
    class Peer(_message.Message):
        __slots__ = ("address", "transport")
        ADDRESS_FIELD_NUMBER: _ClassVar[int]
        TRANSPORT_FIELD_NUMBER: _ClassVar[int]
        address: str
        transport: str
        def __init__(self, address: _Optional[str] = ..., transport: _Optional[str] = ...) -> None: ...
    class Router(_message.Message):
        __slots__ = ("address", "lag_seconds", "failure")
        ADDRESS_FIELD_NUMBER: _ClassVar[int]
        LAG_SECONDS_FIELD_NUMBER: _ClassVar[int]
        FAILURE_FIELD_NUMBER: _ClassVar[int]
        address: str
        lag_seconds: float
        failure: str
        def __init__(self, address: _Optional[str] = ..., lag_seconds: _Optional[float] = ..., failure: _Optional[str] = ...) -> None: ...
    class Client(_message.Message):
        __slots__ = ("process_id", "kernels")
        PROCESS_ID_FIELD_NUMBER: _ClassVar[int]
        KERNELS_FIELD_NUMBER: _ClassVar[int]
        process_id: int
        kernels: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, process_id: _Optional[int] = ..., kernels: _Optional[_Iterable[str]] = ...) -> None: ...
    class Device(_message.Message):
        __slots__ = ("kind", "name", "numa_node")
        KIND_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        NUMA_NODE_FIELD_NUMBER: _ClassVar[int]
        kind: str
        name: str
        numa_node: int
        def __init__(self, kind: _Optional[str] = ..., name: _Optional[str] = ..., numa_node: _Optional[int] = ...) -> None: ...
    class LookupPagesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class LoadPagesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class TransferBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class StoresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class EnginePagesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class RecentEnginePagesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RDMA_PORTS_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    ROUTERS_FIELD_NUMBER: _ClassVar[int]
    LOOKUP_PAGES_FIELD_NUMBER: _ClassVar[int]
    LOAD_PAGES_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_BYTES_FIELD_NUMBER: _ClassVar[int]
    STORES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FAILURES_FIELD_NUMBER: _ClassVar[int]
    PEER_FAILURES_FIELD_NUMBER: _ClassVar[int]
    LINK_FAILURES_FIELD_NUMBER: _ClassVar[int]
    CLIENT_KERNELS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    HOST_POOL_NUMA_NODES_FIELD_NUMBER: _ClassVar[int]
    GATEWAYS_FIELD_NUMBER: _ClassVar[int]
    ENGINE_PAGES_FIELD_NUMBER: _ClassVar[int]
    RECENT_ENGINE_PAGES_FIELD_NUMBER: _ClassVar[int]
    ENGINES_FIELD_NUMBER: _ClassVar[int]
    QUOTAS_FIELD_NUMBER: _ClassVar[int]
    DRAINED_FIELD_NUMBER: _ClassVar[int]
    AWAITS_CLIENTS_FIELD_NUMBER: _ClassVar[int]
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    OBJECT_STORE_BYTES_FIELD_NUMBER: _ClassVar[int]
    OBJECT_STORE_PAGES_FIELD_NUMBER: _ClassVar[int]
    address: str
    version: str
    uptime_seconds: float
    rdma_ports: int
    clients: int
    pools: _containers.RepeatedCompositeFieldContainer[GetStatusResponse.Pool]
    namespaces: _containers.RepeatedCompositeFieldContainer[GetStatusResponse.Namespace]
    peers: _containers.RepeatedCompositeFieldContainer[GetStatusResponse.Peer]
    routers: _containers.RepeatedCompositeFieldContainer[GetStatusResponse.Router]
    lookup_pages: _containers.ScalarMap[str, int]
    load_pages: _containers.ScalarMap[str, int]
    transfer_bytes: _containers.ScalarMap[str, int]
    stores: _containers.ScalarMap[str, int]
    checksum_failures: int
    peer_failures: int
    link_failures: _containers.RepeatedScalarFieldContainer[str]
    client_kernels: _containers.RepeatedCompositeFieldContainer[GetStatusResponse.Client]
    devices: _containers.RepeatedCompositeFieldContainer[GetStatusResponse.Device]
    host_pool_numa_nodes: _containers.RepeatedScalarFieldContainer[int]
    gateways: _containers.RepeatedCompositeFieldContainer[GatewayStatus]
    engine_pages: _containers.ScalarMap[str, int]
    recent_engine_pages: _containers.ScalarMap[str, int]
    engines: _containers.RepeatedCompositeFieldContainer[GetStatusResponse.Engine]
    quotas: _containers.RepeatedCompositeFieldContainer[GetStatusResponse.Quota]
    drained: bool
    awaits_clients: bool
    problems: _containers.RepeatedCompositeFieldContainer[GatewayStatus.Problem]
    object_store_bytes: int
    object_store_pages: int
    def __init__(self, address: _Optional[str] = ..., version: _Optional[str] = ..., uptime_seconds: _Optional[float] = ..., rdma_ports: _Optional[int] = ..., clients: _Optional[int] = ..., pools: _Optional[_Iterable[_Union[GetStatusResponse.Pool, _Mapping]]] = ..., namespaces: _Optional[_Iterable[_Union[GetStatusResponse.Namespace, _Mapping]]] = ..., peers: _Optional[_Iterable[_Union[GetStatusResponse.Peer, _Mapping]]] = ..., routers: _Optional[_Iterable[_Union[GetStatusResponse.Router, _Mapping]]] = ..., lookup_pages: _Optional[_Mapping[str, int]] = ..., load_pages: _Optional[_Mapping[str, int]] = ..., transfer_bytes: _Optional[_Mapping[str, int]] = ..., stores: _Optional[_Mapping[str, int]] = ..., checksum_failures: _Optional[int] = ..., peer_failures: _Optional[int] = ..., link_failures: _Optional[_Iterable[str]] = ..., client_kernels: _Optional[_Iterable[_Union[GetStatusResponse.Client, _Mapping]]] = ..., devices: _Optional[_Iterable[_Union[GetStatusResponse.Device, _Mapping]]] = ..., host_pool_numa_nodes: _Optional[_Iterable[int]] = ..., gateways: _Optional[_Iterable[_Union[GatewayStatus, _Mapping]]] = ..., engine_pages: _Optional[_Mapping[str, int]] = ..., recent_engine_pages: _Optional[_Mapping[str, int]] = ..., engines: _Optional[_Iterable[_Union[GetStatusResponse.Engine, _Mapping]]] = ..., quotas: _Optional[_Iterable[_Union[GetStatusResponse.Quota, _Mapping]]] = ..., drained: bool = ..., awaits_clients: bool = ..., problems: _Optional[_Iterable[_Union[GatewayStatus.Problem, _Mapping]]] = ..., object_store_bytes: _Optional[int] = ..., object_store_pages: _Optional[int] = ...) -> None: ...

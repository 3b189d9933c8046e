from kvrouterd_client._protocol.generated import common_pb2 as _common_pb2
from kvrouterd_client._protocol.generated import engine_pb2 as _engine_pb2
from kvrouterd_client._protocol.generated import router_pb2 as _router_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Pages(_message.Message):
    __slots__ = ("hashes", "shelves", "model", "tenant", "hint_json")
    HASHES_FIELD_NUMBER: _ClassVar[int]
    SHELVES_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    HINT_JSON_FIELD_NUMBER: _ClassVar[int]
    hashes: _common_pb2.PageHashes
    shelves: _containers.RepeatedCompositeFieldContainer[_engine_pb2.Register]
    model: str
    tenant: str
    hint_json: str
    def __init__(self, hashes: _Optional[_Union[_common_pb2.PageHashes, _Mapping]] = ..., shelves: _Optional[_Iterable[_Union[_engine_pb2.Register, _Mapping]]] = ..., model: _Optional[str] = ..., tenant: _Optional[str] = ..., hint_json: _Optional[str] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("status", "pages", "detail", "unreached")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    UNREACHED_FIELD_NUMBER: _ClassVar[int]
    status: _common_pb2.Status
    pages: int
    detail: str
    unreached: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, status: _Optional[_Union[_common_pb2.Status, str]] = ..., pages: _Optional[int] = ..., detail: _Optional[str] = ..., unreached: _Optional[_Iterable[str]] = ...) -> None: ...

class PrefetchRequest(_message.Message):
    __slots__ = ("pages",)
    PAGES_FIELD_NUMBER: _ClassVar[int]
    pages: Pages
    def __init__(self, pages: _Optional[_Union[Pages, _Mapping]] = ...) -> None: ...

class PrefetchResponse(_message.Message):
    __slots__ = ("outcome",)
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    outcome: Outcome
    def __init__(self, outcome: _Optional[_Union[Outcome, _Mapping]] = ...) -> None: ...

class PinRequest(_message.Message):
    __slots__ = ("pages", "ttl_ms")
    PAGES_FIELD_NUMBER: _ClassVar[int]
    TTL_MS_FIELD_NUMBER: _ClassVar[int]
    pages: Pages
    ttl_ms: int
    def __init__(self, pages: _Optional[_Union[Pages, _Mapping]] = ..., ttl_ms: _Optional[int] = ...) -> None: ...

class PinResponse(_message.Message):
    __slots__ = ("outcome",)
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    outcome: Outcome
    def __init__(self, outcome: _Optional[_Union[Outcome, _Mapping]] = ...) -> None: ...

class UnpinRequest(_message.Message):
    __slots__ = ("pages",)
    PAGES_FIELD_NUMBER: _ClassVar[int]
    pages: Pages
    def __init__(self, pages: _Optional[_Union[Pages, _Mapping]] = ...) -> None: ...

class UnpinResponse(_message.Message):
    __slots__ = ("outcome",)
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    outcome: Outcome
    def __init__(self, outcome: _Optional[_Union[Outcome, _Mapping]] = ...) -> None: ...

class ReplicateRequest(_message.Message):
    __slots__ = ("pages", "nodes")
    PAGES_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    pages: Pages
    nodes: int
    def __init__(self, pages: _Optional[_Union[Pages, _Mapping]] = ..., nodes: _Optional[int] = ...) -> None: ...

class ReplicateResponse(_message.Message):
    __slots__ = ("outcome",)
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    outcome: Outcome
    def __init__(self, outcome: _Optional[_Union[Outcome, _Mapping]] = ...) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ("max_bytes",)
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    max_bytes: int
    def __init__(self, max_bytes: _Optional[int] = ...) -> None: ...

class DrainResponse(_message.Message):
    __slots__ = ("outcome",)
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    outcome: Outcome
    def __init__(self, outcome: _Optional[_Union[Outcome, _Mapping]] = ...) -> None: ...

class ClearRequest(_message.Message):
    __slots__ = ("model", "tenant", "namespace", "this_node_only")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    THIS_NODE_ONLY_FIELD_NUMBER: _ClassVar[int]
    model: str
    tenant: str
    namespace: bytes
    this_node_only: bool
    def __init__(self, model: _Optional[str] = ..., tenant: _Optional[str] = ..., namespace: _Optional[bytes] = ..., this_node_only: bool = ...) -> None: ...

class ClearResponse(_message.Message):
    __slots__ = ("outcome",)
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    outcome: Outcome
    def __init__(self, outcome: _Optional[_Union[Outcome, _Mapping]] = ...) -> None: ...

class FindPagesRequest(_message.Message):
    __slots__ = ("pages",)
    PAGES_FIELD_NUMBER: _ClassVar[int]
    pages: Pages
    def __init__(self, pages: _Optional[_Union[Pages, _Mapping]] = ...) -> None: ...

class FindPagesResponse(_message.Message):
    __slots__ = ("outcome", "holders")
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    outcome: Outcome
    holders: _containers.RepeatedCompositeFieldContainer[_router_pb2.Prefix]
    def __init__(self, outcome: _Optional[_Union[Outcome, _Mapping]] = ..., holders: _Optional[_Iterable[_Union[_router_pb2.Prefix, _Mapping]]] = ...) -> None: ...

class ListShelvesRequest(_message.Message):
    __slots__ = ("model", "tenant")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    model: str
    tenant: str
    def __init__(self, model: _Optional[str] = ..., tenant: _Optional[str] = ...) -> None: ...

class ListShelvesResponse(_message.Message):
    __slots__ = ("shelves", "address")
    SHELVES_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    shelves: _containers.RepeatedCompositeFieldContainer[_engine_pb2.Register]
    address: str
    def __init__(self, shelves: _Optional[_Iterable[_Union[_engine_pb2.Register, _Mapping]]] = ..., address: _Optional[str] = ...) -> None: ...

class ListModelsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListModelsResponse(_message.Message):
    __slots__ = ("models", "outcome")
    class Model(_message.Message):
        __slots__ = ("model", "tenant", "served_names")
        MODEL_FIELD_NUMBER: _ClassVar[int]
        TENANT_FIELD_NUMBER: _ClassVar[int]
        SERVED_NAMES_FIELD_NUMBER: _ClassVar[int]
        model: str
        tenant: str
        served_names: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, model: _Optional[str] = ..., tenant: _Optional[str] = ..., served_names: _Optional[_Iterable[str]] = ...) -> None: ...
    MODELS_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[ListModelsResponse.Model]
    outcome: Outcome
    def __init__(self, models: _Optional[_Iterable[_Union[ListModelsResponse.Model, _Mapping]]] = ..., outcome: _Optional[_Union[Outcome, _Mapping]] = ...) -> None: ...

class ListPinsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListPinsResponse(_message.Message):
    __slots__ = ("pins",)
    class Pin(_message.Message):
        __slots__ = ("model", "tenant", "pages", "size_bytes", "expires_in_ms", "hashes")
        MODEL_FIELD_NUMBER: _ClassVar[int]
        TENANT_FIELD_NUMBER: _ClassVar[int]
        PAGES_FIELD_NUMBER: _ClassVar[int]
        SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
        EXPIRES_IN_MS_FIELD_NUMBER: _ClassVar[int]
        HASHES_FIELD_NUMBER: _ClassVar[int]
        model: str
        tenant: str
        pages: int
        size_bytes: int
        expires_in_ms: int
        hashes: _containers.RepeatedCompositeFieldContainer[_common_pb2.PageHashes]
        def __init__(self, model: _Optional[str] = ..., tenant: _Optional[str] = ..., pages: _Optional[int] = ..., size_bytes: _Optional[int] = ..., expires_in_ms: _Optional[int] = ..., hashes: _Optional[_Iterable[_Union[_common_pb2.PageHashes, _Mapping]]] = ...) -> None: ...
    PINS_FIELD_NUMBER: _ClassVar[int]
    pins: _containers.RepeatedCompositeFieldContainer[ListPinsResponse.Pin]
    def __init__(self, pins: _Optional[_Iterable[_Union[ListPinsResponse.Pin, _Mapping]]] = ...) -> None: ...

class SetQuotaRequest(_message.Message):
    __slots__ = ("tenant", "limit_bytes")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    limit_bytes: int
    def __init__(self, tenant: _Optional[str] = ..., limit_bytes: _Optional[int] = ...) -> None: ...

class SetQuotaResponse(_message.Message):
    __slots__ = ("used_bytes", "evicted_pages")
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    EVICTED_PAGES_FIELD_NUMBER: _ClassVar[int]
    used_bytes: int
    evicted_pages: int
    def __init__(self, used_bytes: _Optional[int] = ..., evicted_pages: _Optional[int] = ...) -> None: ...

class SetDrainedRequest(_message.Message):
    __slots__ = ("drained",)
    DRAINED_FIELD_NUMBER: _ClassVar[int]
    drained: bool
    def __init__(self, drained: bool = ...) -> None: ...

class SetDrainedResponse(_message.Message):
    __slots__ = ("was_drained",)
    WAS_DRAINED_FIELD_NUMBER: _ClassVar[int]
    was_drained: bool
    def __init__(self, was_drained: bool = ...) -> None: ...

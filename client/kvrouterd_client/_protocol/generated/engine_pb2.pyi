from kvrouterd_client._protocol.generated import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SessionRequest(_message.Message):
    __slots__ = ("commands",)
    COMMANDS_FIELD_NUMBER: _ClassVar[int]
    commands: _containers.RepeatedCompositeFieldContainer[Command]
    def __init__(self, commands: _Optional[_Iterable[_Union[Command, _Mapping]]] = ...) -> None: ...

class SessionResponse(_message.Message):
    __slots__ = ("events",)
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[Event]
    def __init__(self, events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("id", "hello", "register", "lookup", "store", "seal", "load", "release", "finish", "settle", "busy_requests", "stream_pages", "allocate", "retract", "kernels", "engine")
    ID_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    REGISTER_FIELD_NUMBER: _ClassVar[int]
    LOOKUP_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    SEAL_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    SETTLE_FIELD_NUMBER: _ClassVar[int]
    BUSY_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    STREAM_PAGES_FIELD_NUMBER: _ClassVar[int]
    ALLOCATE_FIELD_NUMBER: _ClassVar[int]
    RETRACT_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    id: int
    hello: Hello
    register: Register
    lookup: Lookup
    store: Store
    seal: Seal
    load: Load
    release: Release
    finish: Finish
    settle: Settle
    busy_requests: int
    stream_pages: bool
    allocate: Allocate
    retract: Slots
    kernels: Kernels
    engine: _common_pb2.EngineReport
    def __init__(self, id: _Optional[int] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., register: _Optional[_Union[Register, _Mapping]] = ..., lookup: _Optional[_Union[Lookup, _Mapping]] = ..., store: _Optional[_Union[Store, _Mapping]] = ..., seal: _Optional[_Union[Seal, _Mapping]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., release: _Optional[_Union[Release, _Mapping]] = ..., finish: _Optional[_Union[Finish, _Mapping]] = ..., settle: _Optional[_Union[Settle, _Mapping]] = ..., busy_requests: _Optional[int] = ..., stream_pages: bool = ..., allocate: _Optional[_Union[Allocate, _Mapping]] = ..., retract: _Optional[_Union[Slots, _Mapping]] = ..., kernels: _Optional[_Union[Kernels, _Mapping]] = ..., engine: _Optional[_Union[_common_pb2.EngineReport, _Mapping]] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("id", "welcome", "coverage", "reserved", "chunk", "end", "allocated")
    ID_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    COVERAGE_FIELD_NUMBER: _ClassVar[int]
    RESERVED_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    ALLOCATED_FIELD_NUMBER: _ClassVar[int]
    id: int
    welcome: Welcome
    coverage: Coverage
    reserved: Reserved
    chunk: Chunk
    end: End
    allocated: Allocated
    def __init__(self, id: _Optional[int] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., coverage: _Optional[_Union[Coverage, _Mapping]] = ..., reserved: _Optional[_Union[Reserved, _Mapping]] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ..., end: _Optional[_Union[End, _Mapping]] = ..., allocated: _Optional[_Union[Allocated, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol_version",)
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    def __init__(self, protocol_version: _Optional[int] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("incarnation", "pool_path", "generation_index", "device_pools", "verify_checksums", "signal_path", "signal_key", "socket_takes_all_commands")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    POOL_PATH_FIELD_NUMBER: _ClassVar[int]
    GENERATION_INDEX_FIELD_NUMBER: _ClassVar[int]
    DEVICE_POOLS_FIELD_NUMBER: _ClassVar[int]
    VERIFY_CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_PATH_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_KEY_FIELD_NUMBER: _ClassVar[int]
    SOCKET_TAKES_ALL_COMMANDS_FIELD_NUMBER: _ClassVar[int]
    incarnation: int
    pool_path: str
    generation_index: int
    device_pools: _containers.RepeatedCompositeFieldContainer[DevicePool]
    verify_checksums: bool
    signal_path: str
    signal_key: bytes
    socket_takes_all_commands: bool
    def __init__(self, incarnation: _Optional[int] = ..., pool_path: _Optional[str] = ..., generation_index: _Optional[int] = ..., device_pools: _Optional[_Iterable[_Union[DevicePool, _Mapping]]] = ..., verify_checksums: bool = ..., signal_path: _Optional[str] = ..., signal_key: _Optional[bytes] = ..., socket_takes_all_commands: bool = ...) -> None: ...

class Kernels(_message.Message):
    __slots__ = ("process_id", "names")
    PROCESS_ID_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    process_id: int
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, process_id: _Optional[int] = ..., names: _Optional[_Iterable[str]] = ...) -> None: ...

class DevicePool(_message.Message):
    __slots__ = ("number", "device", "size_bytes", "path", "memory_handle", "memory_offset", "counter_handle", "counter_offset", "event_handle", "event_sync_required")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    MEMORY_HANDLE_FIELD_NUMBER: _ClassVar[int]
    MEMORY_OFFSET_FIELD_NUMBER: _ClassVar[int]
    COUNTER_HANDLE_FIELD_NUMBER: _ClassVar[int]
    COUNTER_OFFSET_FIELD_NUMBER: _ClassVar[int]
    EVENT_HANDLE_FIELD_NUMBER: _ClassVar[int]
    EVENT_SYNC_REQUIRED_FIELD_NUMBER: _ClassVar[int]
    number: int
    device: str
    size_bytes: int
    path: str
    memory_handle: bytes
    memory_offset: int
    counter_handle: bytes
    counter_offset: int
    event_handle: bytes
    event_sync_required: bool
    def __init__(self, number: _Optional[int] = ..., device: _Optional[str] = ..., size_bytes: _Optional[int] = ..., path: _Optional[str] = ..., memory_handle: _Optional[bytes] = ..., memory_offset: _Optional[int] = ..., counter_handle: _Optional[bytes] = ..., counter_offset: _Optional[int] = ..., event_handle: _Optional[bytes] = ..., event_sync_required: bool = ...) -> None: ...

class Allocate(_message.Message):
    __slots__ = ("shelf", "slots", "pool", "resume")
    SHELF_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    shelf: int
    slots: int
    pool: int
    resume: Allocated
    def __init__(self, shelf: _Optional[int] = ..., slots: _Optional[int] = ..., pool: _Optional[int] = ..., resume: _Optional[_Union[Allocated, _Mapping]] = ...) -> None: ...

class Allocated(_message.Message):
    __slots__ = ("offset", "pool_id", "generation")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    POOL_ID_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    offset: int
    pool_id: int
    generation: int
    def __init__(self, offset: _Optional[int] = ..., pool_id: _Optional[int] = ..., generation: _Optional[int] = ...) -> None: ...

class Slots(_message.Message):
    __slots__ = ("allocation", "indexes")
    ALLOCATION_FIELD_NUMBER: _ClassVar[int]
    INDEXES_FIELD_NUMBER: _ClassVar[int]
    allocation: int
    indexes: bytes
    def __init__(self, allocation: _Optional[int] = ..., indexes: _Optional[bytes] = ...) -> None: ...

class Register(_message.Message):
    __slots__ = ("identity", "shard", "band_bytes")
    class IdentityEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    BAND_BYTES_FIELD_NUMBER: _ClassVar[int]
    identity: _containers.ScalarMap[str, str]
    shard: _common_pb2.Shard
    band_bytes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, identity: _Optional[_Mapping[str, str]] = ..., shard: _Optional[_Union[_common_pb2.Shard, _Mapping]] = ..., band_bytes: _Optional[_Iterable[int]] = ...) -> None: ...

class Lookup(_message.Message):
    __slots__ = ("shelves", "hashes", "timeout_ms", "first_pages", "wait", "hint_json", "traceparent")
    SHELVES_FIELD_NUMBER: _ClassVar[int]
    HASHES_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    FIRST_PAGES_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    HINT_JSON_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    shelves: _containers.RepeatedScalarFieldContainer[int]
    hashes: _common_pb2.PageHashes
    timeout_ms: int
    first_pages: _containers.RepeatedScalarFieldContainer[int]
    wait: bool
    hint_json: str
    traceparent: str
    def __init__(self, shelves: _Optional[_Iterable[int]] = ..., hashes: _Optional[_Union[_common_pb2.PageHashes, _Mapping]] = ..., timeout_ms: _Optional[int] = ..., first_pages: _Optional[_Iterable[int]] = ..., wait: bool = ..., hint_json: _Optional[str] = ..., traceparent: _Optional[str] = ...) -> None: ...

class Coverage(_message.Message):
    __slots__ = ("shards", "router_error", "difference")
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    ROUTER_ERROR_FIELD_NUMBER: _ClassVar[int]
    DIFFERENCE_FIELD_NUMBER: _ClassVar[int]
    shards: _containers.RepeatedCompositeFieldContainer[ShardCoverage]
    router_error: str
    difference: str
    def __init__(self, shards: _Optional[_Iterable[_Union[ShardCoverage, _Mapping]]] = ..., router_error: _Optional[str] = ..., difference: _Optional[str] = ...) -> None: ...

class ShardCoverage(_message.Message):
    __slots__ = ("shard", "present")
    SHARD_FIELD_NUMBER: _ClassVar[int]
    PRESENT_FIELD_NUMBER: _ClassVar[int]
    shard: _common_pb2.Shard
    present: bytes
    def __init__(self, shard: _Optional[_Union[_common_pb2.Shard, _Mapping]] = ..., present: _Optional[bytes] = ...) -> None: ...

class Store(_message.Message):
    __slots__ = ("shelf", "hashes", "hold", "timeout_ms", "pool", "slots")
    SHELF_FIELD_NUMBER: _ClassVar[int]
    HASHES_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    shelf: int
    hashes: _common_pb2.PageHashes
    hold: Hold
    timeout_ms: int
    pool: int
    slots: Slots
    def __init__(self, shelf: _Optional[int] = ..., hashes: _Optional[_Union[_common_pb2.PageHashes, _Mapping]] = ..., hold: _Optional[_Union[Hold, _Mapping]] = ..., timeout_ms: _Optional[int] = ..., pool: _Optional[int] = ..., slots: _Optional[_Union[Slots, _Mapping]] = ...) -> None: ...

class Hold(_message.Message):
    __slots__ = ("name", "offer_id", "ttl_ms")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OFFER_ID_FIELD_NUMBER: _ClassVar[int]
    TTL_MS_FIELD_NUMBER: _ClassVar[int]
    name: bytes
    offer_id: int
    ttl_ms: int
    def __init__(self, name: _Optional[bytes] = ..., offer_id: _Optional[int] = ..., ttl_ms: _Optional[int] = ...) -> None: ...

class Settle(_message.Message):
    __slots__ = ("shelf", "settlement")
    SHELF_FIELD_NUMBER: _ClassVar[int]
    SETTLEMENT_FIELD_NUMBER: _ClassVar[int]
    shelf: int
    settlement: _common_pb2.Settlement
    def __init__(self, shelf: _Optional[int] = ..., settlement: _Optional[_Union[_common_pb2.Settlement, _Mapping]] = ...) -> None: ...

class Reserved(_message.Message):
    __slots__ = ("positions", "offsets", "held_pages", "generation", "in_place")
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    HELD_PAGES_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    IN_PLACE_FIELD_NUMBER: _ClassVar[int]
    positions: bytes
    offsets: bytes
    held_pages: int
    generation: int
    in_place: bool
    def __init__(self, positions: _Optional[bytes] = ..., offsets: _Optional[bytes] = ..., held_pages: _Optional[int] = ..., generation: _Optional[int] = ..., in_place: bool = ...) -> None: ...

class Seal(_message.Message):
    __slots__ = ("checksums", "data", "first_page")
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    FIRST_PAGE_FIELD_NUMBER: _ClassVar[int]
    checksums: bytes
    data: bytes
    first_page: int
    def __init__(self, checksums: _Optional[bytes] = ..., data: _Optional[bytes] = ..., first_page: _Optional[int] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("shelf", "hashes", "timeout_ms", "keep", "layerwise", "avoid", "linger", "hint_json", "hold_ms", "pool", "slots", "traceparent")
    SHELF_FIELD_NUMBER: _ClassVar[int]
    HASHES_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    LAYERWISE_FIELD_NUMBER: _ClassVar[int]
    AVOID_FIELD_NUMBER: _ClassVar[int]
    LINGER_FIELD_NUMBER: _ClassVar[int]
    HINT_JSON_FIELD_NUMBER: _ClassVar[int]
    HOLD_MS_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    shelf: int
    hashes: _common_pb2.PageHashes
    timeout_ms: int
    keep: bool
    layerwise: bool
    avoid: _containers.RepeatedCompositeFieldContainer[Copy]
    linger: bool
    hint_json: str
    hold_ms: int
    pool: int
    slots: Slots
    traceparent: str
    def __init__(self, shelf: _Optional[int] = ..., hashes: _Optional[_Union[_common_pb2.PageHashes, _Mapping]] = ..., timeout_ms: _Optional[int] = ..., keep: bool = ..., layerwise: bool = ..., avoid: _Optional[_Iterable[_Union[Copy, _Mapping]]] = ..., linger: bool = ..., hint_json: _Optional[str] = ..., hold_ms: _Optional[int] = ..., pool: _Optional[int] = ..., slots: _Optional[_Union[Slots, _Mapping]] = ..., traceparent: _Optional[str] = ...) -> None: ...

class Copy(_message.Message):
    __slots__ = ("source", "page")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    source: int
    page: int
    def __init__(self, source: _Optional[int] = ..., page: _Optional[int] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("first_page", "first_band", "bands", "offsets", "checksums", "generation", "source", "in_place", "data", "were_here", "source_of_others")
    FIRST_PAGE_FIELD_NUMBER: _ClassVar[int]
    FIRST_BAND_FIELD_NUMBER: _ClassVar[int]
    BANDS_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    IN_PLACE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    WERE_HERE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_OF_OTHERS_FIELD_NUMBER: _ClassVar[int]
    first_page: int
    first_band: int
    bands: int
    offsets: bytes
    checksums: bytes
    generation: int
    source: int
    in_place: bool
    data: bytes
    were_here: bytes
    source_of_others: int
    def __init__(self, first_page: _Optional[int] = ..., first_band: _Optional[int] = ..., bands: _Optional[int] = ..., offsets: _Optional[bytes] = ..., checksums: _Optional[bytes] = ..., generation: _Optional[int] = ..., source: _Optional[int] = ..., in_place: bool = ..., data: _Optional[bytes] = ..., were_here: _Optional[bytes] = ..., source_of_others: _Optional[int] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Finish(_message.Message):
    __slots__ = ("status", "corrupt_page")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    CORRUPT_PAGE_FIELD_NUMBER: _ClassVar[int]
    status: _common_pb2.Status
    corrupt_page: int
    def __init__(self, status: _Optional[_Union[_common_pb2.Status, str]] = ..., corrupt_page: _Optional[int] = ...) -> None: ...

class End(_message.Message):
    __slots__ = ("status", "pages", "detail", "backpressure_ms")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    BACKPRESSURE_MS_FIELD_NUMBER: _ClassVar[int]
    status: _common_pb2.Status
    pages: int
    detail: str
    backpressure_ms: int
    def __init__(self, status: _Optional[_Union[_common_pb2.Status, str]] = ..., pages: _Optional[int] = ..., detail: _Optional[str] = ..., backpressure_ms: _Optional[int] = ...) -> None: ...

from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Status(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STATUS_UNSPECIFIED: _ClassVar[Status]
    STATUS_OK: _ClassVar[Status]
    STATUS_MISS: _ClassVar[Status]
    STATUS_TIMEOUT: _ClassVar[Status]
    STATUS_CANCELLED: _ClassVar[Status]
    STATUS_UNAVAILABLE: _ClassVar[Status]
    STATUS_FULL: _ClassVar[Status]
    STATUS_CORRUPT: _ClassVar[Status]
    STATUS_INVALID: _ClassVar[Status]

class Tier(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TIER_UNSPECIFIED: _ClassVar[Tier]
    TIER_HOST: _ClassVar[Tier]
    TIER_ENGINE: _ClassVar[Tier]
    TIER_GPU: _ClassVar[Tier]
    TIER_DISK: _ClassVar[Tier]
STATUS_UNSPECIFIED: Status
STATUS_OK: Status
STATUS_MISS: Status
STATUS_TIMEOUT: Status
STATUS_CANCELLED: Status
STATUS_UNAVAILABLE: Status
STATUS_FULL: Status
STATUS_CORRUPT: Status
STATUS_INVALID: Status
TIER_UNSPECIFIED: Tier
TIER_HOST: Tier
TIER_ENGINE: Tier
TIER_GPU: Tier
TIER_DISK: Tier

class PageHashes(_message.Message):
    __slots__ = ("hash_bytes", "joined")
    HASH_BYTES_FIELD_NUMBER: _ClassVar[int]
    JOINED_FIELD_NUMBER: _ClassVar[int]
    hash_bytes: int
    joined: bytes
    def __init__(self, hash_bytes: _Optional[int] = ..., joined: _Optional[bytes] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("group", "index", "count", "layout_tag")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_TAG_FIELD_NUMBER: _ClassVar[int]
    group: int
    index: int
    count: int
    layout_tag: int
    def __init__(self, group: _Optional[int] = ..., index: _Optional[int] = ..., count: _Optional[int] = ..., layout_tag: _Optional[int] = ...) -> None: ...

class Identity(_message.Message):
    __slots__ = ("fields",)
    class FieldsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    fields: _containers.ScalarMap[str, str]
    def __init__(self, fields: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Settlement(_message.Message):
    __slots__ = ("name", "offer_ids", "taker", "takers", "attempt")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OFFER_IDS_FIELD_NUMBER: _ClassVar[int]
    TAKER_FIELD_NUMBER: _ClassVar[int]
    TAKERS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    name: bytes
    offer_ids: _containers.RepeatedScalarFieldContainer[int]
    taker: int
    takers: int
    attempt: int
    def __init__(self, name: _Optional[bytes] = ..., offer_ids: _Optional[_Iterable[int]] = ..., taker: _Optional[int] = ..., takers: _Optional[int] = ..., attempt: _Optional[int] = ...) -> None: ...

class EngineReport(_message.Message):
    __slots__ = ("model", "tenant", "served_names", "rank", "role", "recipe", "adapters", "events_endpoint", "replay_endpoint", "ranks")
    class AdaptersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    SERVED_NAMES_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    EVENTS_ENDPOINT_FIELD_NUMBER: _ClassVar[int]
    REPLAY_ENDPOINT_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    model: str
    tenant: str
    served_names: _containers.RepeatedScalarFieldContainer[str]
    rank: int
    role: str
    recipe: HashRecipe
    adapters: _containers.ScalarMap[str, str]
    events_endpoint: str
    replay_endpoint: str
    ranks: int
    def __init__(self, model: _Optional[str] = ..., tenant: _Optional[str] = ..., served_names: _Optional[_Iterable[str]] = ..., rank: _Optional[int] = ..., role: _Optional[str] = ..., recipe: _Optional[_Union[HashRecipe, _Mapping]] = ..., adapters: _Optional[_Mapping[str, str]] = ..., events_endpoint: _Optional[str] = ..., replay_endpoint: _Optional[str] = ..., ranks: _Optional[int] = ...) -> None: ...

class HashRecipe(_message.Message):
    __slots__ = ("engine", "algorithm", "first_parent", "block_tokens", "page_tokens", "lookahead", "test_hash")
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    ALGORITHM_FIELD_NUMBER: _ClassVar[int]
    FIRST_PARENT_FIELD_NUMBER: _ClassVar[int]
    BLOCK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOOKAHEAD_FIELD_NUMBER: _ClassVar[int]
    TEST_HASH_FIELD_NUMBER: _ClassVar[int]
    engine: str
    algorithm: str
    first_parent: bytes
    block_tokens: int
    page_tokens: int
    lookahead: bool
    test_hash: bytes
    def __init__(self, engine: _Optional[str] = ..., algorithm: _Optional[str] = ..., first_parent: _Optional[bytes] = ..., block_tokens: _Optional[int] = ..., page_tokens: _Optional[int] = ..., lookahead: bool = ..., test_hash: _Optional[bytes] = ...) -> None: ...

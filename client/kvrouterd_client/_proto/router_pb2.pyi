from kvrouterd_client._proto import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Node(_message.Message):
    __slots__ = ("incarnation", "address")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    incarnation: int
    address: str
    def __init__(self, incarnation: _Optional[int] = ..., address: _Optional[str] = ...) -> None: ...

class InventoryRequest(_message.Message):
    __slots__ = ("sequence", "node", "protocol_version", "changes", "namespaces")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    node: Node
    protocol_version: int
    changes: _containers.RepeatedCompositeFieldContainer[Change]
    namespaces: _containers.RepeatedCompositeFieldContainer[_common_pb2.Identity]
    def __init__(self, sequence: _Optional[int] = ..., node: _Optional[_Union[Node, _Mapping]] = ..., protocol_version: _Optional[int] = ..., changes: _Optional[_Iterable[_Union[Change, _Mapping]]] = ..., namespaces: _Optional[_Iterable[_Union[_common_pb2.Identity, _Mapping]]] = ...) -> None: ...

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
    __slots__ = ("heartbeat_ms",)
    HEARTBEAT_MS_FIELD_NUMBER: _ClassVar[int]
    heartbeat_ms: int
    def __init__(self, heartbeat_ms: _Optional[int] = ...) -> None: ...

class MatchRequest(_message.Message):
    __slots__ = ("queries",)
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    queries: _containers.RepeatedCompositeFieldContainer[Query]
    def __init__(self, queries: _Optional[_Iterable[_Union[Query, _Mapping]]] = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("keys", "family", "probes")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    FAMILY_FIELD_NUMBER: _ClassVar[int]
    PROBES_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    family: bytes
    probes: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, keys: _Optional[bytes] = ..., family: _Optional[bytes] = ..., probes: _Optional[_Iterable[bytes]] = ...) -> None: ...

class MatchResponse(_message.Message):
    __slots__ = ("answers",)
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    answers: _containers.RepeatedCompositeFieldContainer[Holdings]
    def __init__(self, answers: _Optional[_Iterable[_Union[Holdings, _Mapping]]] = ...) -> None: ...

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

from kvrouterd_client._protocol.generated import common_pb2 as _common_pb2
from kvrouterd_client._protocol.generated import router_pb2 as _router_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ListTransportsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListTransportsResponse(_message.Message):
    __slots__ = ("tcp",)
    TCP_FIELD_NUMBER: _ClassVar[int]
    tcp: bool
    def __init__(self, tcp: bool = ...) -> None: ...

class SurveyRequest(_message.Message):
    __slots__ = ("queries",)
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    queries: _containers.RepeatedCompositeFieldContainer[SurveyQuery]
    def __init__(self, queries: _Optional[_Iterable[_Union[SurveyQuery, _Mapping]]] = ...) -> None: ...

class SurveyQuery(_message.Message):
    __slots__ = ("namespace", "hashes")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    HASHES_FIELD_NUMBER: _ClassVar[int]
    namespace: bytes
    hashes: _common_pb2.PageHashes
    def __init__(self, namespace: _Optional[bytes] = ..., hashes: _Optional[_Union[_common_pb2.PageHashes, _Mapping]] = ...) -> None: ...

class SurveyResponse(_message.Message):
    __slots__ = ("answers",)
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    answers: _containers.RepeatedCompositeFieldContainer[_router_pb2.Holdings]
    def __init__(self, answers: _Optional[_Iterable[_Union[_router_pb2.Holdings, _Mapping]]] = ...) -> None: ...

class LinkRequest(_message.Message):
    __slots__ = ("greeting", "suspects", "settlements")
    GREETING_FIELD_NUMBER: _ClassVar[int]
    SUSPECTS_FIELD_NUMBER: _ClassVar[int]
    SETTLEMENTS_FIELD_NUMBER: _ClassVar[int]
    greeting: Greeting
    suspects: _containers.RepeatedCompositeFieldContainer[Suspect]
    settlements: _containers.RepeatedCompositeFieldContainer[_common_pb2.Settlement]
    def __init__(self, greeting: _Optional[_Union[Greeting, _Mapping]] = ..., suspects: _Optional[_Iterable[_Union[Suspect, _Mapping]]] = ..., settlements: _Optional[_Iterable[_Union[_common_pb2.Settlement, _Mapping]]] = ...) -> None: ...

class LinkResponse(_message.Message):
    __slots__ = ("greeting",)
    GREETING_FIELD_NUMBER: _ClassVar[int]
    greeting: Greeting
    def __init__(self, greeting: _Optional[_Union[Greeting, _Mapping]] = ...) -> None: ...

class Greeting(_message.Message):
    __slots__ = ("protocol_version", "incarnation", "ucx_address", "pull_tag", "express", "takes_long_segments", "over_tcp", "tcp_port", "tcp_key")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    UCX_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PULL_TAG_FIELD_NUMBER: _ClassVar[int]
    EXPRESS_FIELD_NUMBER: _ClassVar[int]
    TAKES_LONG_SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    OVER_TCP_FIELD_NUMBER: _ClassVar[int]
    TCP_PORT_FIELD_NUMBER: _ClassVar[int]
    TCP_KEY_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    incarnation: int
    ucx_address: bytes
    pull_tag: int
    express: bool
    takes_long_segments: bool
    over_tcp: bool
    tcp_port: int
    tcp_key: bytes
    def __init__(self, protocol_version: _Optional[int] = ..., incarnation: _Optional[int] = ..., ucx_address: _Optional[bytes] = ..., pull_tag: _Optional[int] = ..., express: bool = ..., takes_long_segments: bool = ..., over_tcp: bool = ..., tcp_port: _Optional[int] = ..., tcp_key: _Optional[bytes] = ...) -> None: ...

class Pull(_message.Message):
    __slots__ = ("shelf_id", "hashes", "band", "message_pages", "first_tag", "load_id", "position", "spare_pages", "traceparent")
    SHELF_ID_FIELD_NUMBER: _ClassVar[int]
    HASHES_FIELD_NUMBER: _ClassVar[int]
    BAND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_PAGES_FIELD_NUMBER: _ClassVar[int]
    FIRST_TAG_FIELD_NUMBER: _ClassVar[int]
    LOAD_ID_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    SPARE_PAGES_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    shelf_id: bytes
    hashes: _common_pb2.PageHashes
    band: int
    message_pages: _containers.RepeatedScalarFieldContainer[int]
    first_tag: int
    load_id: int
    position: int
    spare_pages: _containers.RepeatedScalarFieldContainer[int]
    traceparent: str
    def __init__(self, shelf_id: _Optional[bytes] = ..., hashes: _Optional[_Union[_common_pb2.PageHashes, _Mapping]] = ..., band: _Optional[int] = ..., message_pages: _Optional[_Iterable[int]] = ..., first_tag: _Optional[int] = ..., load_id: _Optional[int] = ..., position: _Optional[int] = ..., spare_pages: _Optional[_Iterable[int]] = ..., traceparent: _Optional[str] = ...) -> None: ...

class Pulled(_message.Message):
    __slots__ = ("pages", "checksums", "places", "may_have_more", "is_busy")
    PAGES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    MAY_HAVE_MORE_FIELD_NUMBER: _ClassVar[int]
    IS_BUSY_FIELD_NUMBER: _ClassVar[int]
    pages: int
    checksums: bytes
    places: _containers.RepeatedScalarFieldContainer[int]
    may_have_more: bool
    is_busy: bool
    def __init__(self, pages: _Optional[int] = ..., checksums: _Optional[bytes] = ..., places: _Optional[_Iterable[int]] = ..., may_have_more: bool = ..., is_busy: bool = ...) -> None: ...

class Suspect(_message.Message):
    __slots__ = ("shelf_id", "hashes")
    SHELF_ID_FIELD_NUMBER: _ClassVar[int]
    HASHES_FIELD_NUMBER: _ClassVar[int]
    shelf_id: bytes
    hashes: _common_pb2.PageHashes
    def __init__(self, shelf_id: _Optional[bytes] = ..., hashes: _Optional[_Union[_common_pb2.PageHashes, _Mapping]] = ...) -> None: ...

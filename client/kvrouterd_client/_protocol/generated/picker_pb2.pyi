from google.protobuf import struct_pb2 as _struct_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PickerEvent(_message.Message):
    __slots__ = ("request_headers", "response_headers", "request_body", "response_body", "request_trailers", "response_trailers", "metadata_context", "protocol_config")
    class Headers(_message.Message):
        __slots__ = ("list", "end_of_stream")
        class List(_message.Message):
            __slots__ = ("headers",)
            HEADERS_FIELD_NUMBER: _ClassVar[int]
            headers: _containers.RepeatedCompositeFieldContainer[PickerHeader]
            def __init__(self, headers: _Optional[_Iterable[_Union[PickerHeader, _Mapping]]] = ...) -> None: ...
        LIST_FIELD_NUMBER: _ClassVar[int]
        END_OF_STREAM_FIELD_NUMBER: _ClassVar[int]
        list: PickerEvent.Headers.List
        end_of_stream: bool
        def __init__(self, list: _Optional[_Union[PickerEvent.Headers.List, _Mapping]] = ..., end_of_stream: bool = ...) -> None: ...
    class Trailers(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class Metadata(_message.Message):
        __slots__ = ("filter_metadata",)
        class FilterMetadataEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: _struct_pb2.Struct
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ...) -> None: ...
        FILTER_METADATA_FIELD_NUMBER: _ClassVar[int]
        filter_metadata: _containers.MessageMap[str, _struct_pb2.Struct]
        def __init__(self, filter_metadata: _Optional[_Mapping[str, _struct_pb2.Struct]] = ...) -> None: ...
    class Modes(_message.Message):
        __slots__ = ("request_body_mode", "response_body_mode")
        REQUEST_BODY_MODE_FIELD_NUMBER: _ClassVar[int]
        RESPONSE_BODY_MODE_FIELD_NUMBER: _ClassVar[int]
        request_body_mode: int
        response_body_mode: int
        def __init__(self, request_body_mode: _Optional[int] = ..., response_body_mode: _Optional[int] = ...) -> None: ...
    REQUEST_HEADERS_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_HEADERS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_BODY_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_BODY_FIELD_NUMBER: _ClassVar[int]
    REQUEST_TRAILERS_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_TRAILERS_FIELD_NUMBER: _ClassVar[int]
    METADATA_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_CONFIG_FIELD_NUMBER: _ClassVar[int]
    request_headers: PickerEvent.Headers
    response_headers: PickerEvent.Headers
    request_body: PickerChunk
    response_body: PickerChunk
    request_trailers: PickerEvent.Trailers
    response_trailers: PickerEvent.Trailers
    metadata_context: PickerEvent.Metadata
    protocol_config: PickerEvent.Modes
    def __init__(self, request_headers: _Optional[_Union[PickerEvent.Headers, _Mapping]] = ..., response_headers: _Optional[_Union[PickerEvent.Headers, _Mapping]] = ..., request_body: _Optional[_Union[PickerChunk, _Mapping]] = ..., response_body: _Optional[_Union[PickerChunk, _Mapping]] = ..., request_trailers: _Optional[_Union[PickerEvent.Trailers, _Mapping]] = ..., response_trailers: _Optional[_Union[PickerEvent.Trailers, _Mapping]] = ..., metadata_context: _Optional[_Union[PickerEvent.Metadata, _Mapping]] = ..., protocol_config: _Optional[_Union[PickerEvent.Modes, _Mapping]] = ...) -> None: ...

class PickerAnswer(_message.Message):
    __slots__ = ("request_headers", "response_headers", "request_body", "response_body", "request_trailers", "response_trailers", "immediate_response", "dynamic_metadata")
    class HeaderChanges(_message.Message):
        __slots__ = ("set_headers", "remove_headers")
        class Setting(_message.Message):
            __slots__ = ("header", "append_action")
            HEADER_FIELD_NUMBER: _ClassVar[int]
            APPEND_ACTION_FIELD_NUMBER: _ClassVar[int]
            header: PickerHeader
            append_action: int
            def __init__(self, header: _Optional[_Union[PickerHeader, _Mapping]] = ..., append_action: _Optional[int] = ...) -> None: ...
        SET_HEADERS_FIELD_NUMBER: _ClassVar[int]
        REMOVE_HEADERS_FIELD_NUMBER: _ClassVar[int]
        set_headers: _containers.RepeatedCompositeFieldContainer[PickerAnswer.HeaderChanges.Setting]
        remove_headers: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, set_headers: _Optional[_Iterable[_Union[PickerAnswer.HeaderChanges.Setting, _Mapping]]] = ..., remove_headers: _Optional[_Iterable[str]] = ...) -> None: ...
    class BodyChange(_message.Message):
        __slots__ = ("streamed_response",)
        STREAMED_RESPONSE_FIELD_NUMBER: _ClassVar[int]
        streamed_response: PickerChunk
        def __init__(self, streamed_response: _Optional[_Union[PickerChunk, _Mapping]] = ...) -> None: ...
    class Changes(_message.Message):
        __slots__ = ("header_mutation", "body_mutation")
        HEADER_MUTATION_FIELD_NUMBER: _ClassVar[int]
        BODY_MUTATION_FIELD_NUMBER: _ClassVar[int]
        header_mutation: PickerAnswer.HeaderChanges
        body_mutation: PickerAnswer.BodyChange
        def __init__(self, header_mutation: _Optional[_Union[PickerAnswer.HeaderChanges, _Mapping]] = ..., body_mutation: _Optional[_Union[PickerAnswer.BodyChange, _Mapping]] = ...) -> None: ...
    class Part(_message.Message):
        __slots__ = ("response",)
        RESPONSE_FIELD_NUMBER: _ClassVar[int]
        response: PickerAnswer.Changes
        def __init__(self, response: _Optional[_Union[PickerAnswer.Changes, _Mapping]] = ...) -> None: ...
    class Refusal(_message.Message):
        __slots__ = ("status", "headers", "body")
        class Status(_message.Message):
            __slots__ = ("code",)
            CODE_FIELD_NUMBER: _ClassVar[int]
            code: int
            def __init__(self, code: _Optional[int] = ...) -> None: ...
        STATUS_FIELD_NUMBER: _ClassVar[int]
        HEADERS_FIELD_NUMBER: _ClassVar[int]
        BODY_FIELD_NUMBER: _ClassVar[int]
        status: PickerAnswer.Refusal.Status
        headers: PickerAnswer.HeaderChanges
        body: bytes
        def __init__(self, status: _Optional[_Union[PickerAnswer.Refusal.Status, _Mapping]] = ..., headers: _Optional[_Union[PickerAnswer.HeaderChanges, _Mapping]] = ..., body: _Optional[bytes] = ...) -> None: ...
    REQUEST_HEADERS_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_HEADERS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_BODY_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_BODY_FIELD_NUMBER: _ClassVar[int]
    REQUEST_TRAILERS_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_TRAILERS_FIELD_NUMBER: _ClassVar[int]
    IMMEDIATE_RESPONSE_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_METADATA_FIELD_NUMBER: _ClassVar[int]
    request_headers: PickerAnswer.Part
    response_headers: PickerAnswer.Part
    request_body: PickerAnswer.Part
    response_body: PickerAnswer.Part
    request_trailers: PickerEvent.Trailers
    response_trailers: PickerEvent.Trailers
    immediate_response: PickerAnswer.Refusal
    dynamic_metadata: _struct_pb2.Struct
    def __init__(self, request_headers: _Optional[_Union[PickerAnswer.Part, _Mapping]] = ..., response_headers: _Optional[_Union[PickerAnswer.Part, _Mapping]] = ..., request_body: _Optional[_Union[PickerAnswer.Part, _Mapping]] = ..., response_body: _Optional[_Union[PickerAnswer.Part, _Mapping]] = ..., request_trailers: _Optional[_Union[PickerEvent.Trailers, _Mapping]] = ..., response_trailers: _Optional[_Union[PickerEvent.Trailers, _Mapping]] = ..., immediate_response: _Optional[_Union[PickerAnswer.Refusal, _Mapping]] = ..., dynamic_metadata: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ...) -> None: ...

class PickerHeader(_message.Message):
    __slots__ = ("key", "value", "raw_value")
    KEY_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    RAW_VALUE_FIELD_NUMBER: _ClassVar[int]
    key: str
    value: str
    raw_value: bytes
    def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ..., raw_value: _Optional[bytes] = ...) -> None: ...

class PickerChunk(_message.Message):
    __slots__ = ("body", "end_of_stream")
    BODY_FIELD_NUMBER: _ClassVar[int]
    END_OF_STREAM_FIELD_NUMBER: _ClassVar[int]
    body: bytes
    end_of_stream: bool
    def __init__(self, body: _Optional[bytes] = ..., end_of_stream: bool = ...) -> None: ...

"""A fleet's token and certificates. The files are read at each use, so that they can be replaced."""

import logging
import os
import ssl
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import grpc

from kvrouterd_client._protocol.wire import PROTOCOL_VERSION

log = logging.getLogger("kvrouterd_client")

Value = TypeVar("Value")
File = str | os.PathLike[str]

DEFAULT_TLS_NAME = "kvrouterd"
VERSION_HEADER = "kvrouterd-protocol"
_MIN_TOKEN_CHARACTERS = 16
_MAX_TOKEN_CHARACTERS = 1024


class Certificates(NamedTuple):
    """The contents of a fleet's TLS files."""

    authority: bytes
    chain: bytes | None
    key: bytes | None
    server_context: ssl.SSLContext
    client_context: ssl.SSLContext


class Credentials:
    """Raises ValueError if a file is unusable at first. Later, the last usable contents stay in force."""

    def __init__(
        self,
        *,
        token_file: File | None = None,
        tls_ca: File | None = None,
        tls_cert: File | None = None,
        tls_key: File | None = None,
        tls_name: str = DEFAULT_TLS_NAME,
    ) -> None:
        if bool(tls_cert) != bool(tls_key) or (tls_cert and not tls_ca):
            raise ValueError("a TLS certificate and its key go together, and need a CA")
        self._tls_name = tls_name
        self._tokens = _Reloaded([token_file], _parse_tokens) if token_file else None
        paths = [path for path in (tls_ca, tls_cert, tls_key) if path]
        self._certificates = (
            _Reloaded(paths, lambda *pems: _parse_certificates(paths, *pems)) if paths else None
        )


def tokens(credentials: Credentials) -> list[str]:
    """The first is sent, and all are accepted."""
    return credentials._tokens.current() if credentials._tokens else []


def certificates(credentials: Credentials) -> Certificates | None:
    """The same object until a file changes."""
    return credentials._certificates.current() if credentials._certificates else None


def tls_name(credentials: Credentials) -> str:
    return credentials._tls_name


def call_metadata(credentials: Credentials) -> tuple[tuple[str, str], ...]:
    bearer = (("authorization", f"Bearer {token}") for token in tokens(credentials)[:1])
    return ((VERSION_HEADER, str(PROTOCOL_VERSION)), *bearer)


def new_channel(api: Any, address: str, credentials: Credentials, options: Sequence[tuple[str, Any]]) -> Any:
    """`api` is `grpc` or `grpc.aio`."""
    if not (own := certificates(credentials)):
        return api.insecure_channel(f"dns:///{address}", options=options)
    return api.secure_channel(
        f"dns:///{address}",
        grpc.ssl_channel_credentials(own.authority, own.key, own.chain),
        # Daemons are dialled at addresses that change, so their certificates name the fleet.
        options=[*options, ("grpc.ssl_target_name_override", credentials._tls_name)],
    )


class _Reloaded(Generic[Value]):
    """A value that is read from files, and read again when they change."""

    def __init__(self, paths: Sequence[File], parse: Callable[..., Value]) -> None:
        self._paths = [Path(os.path.expanduser(path)).absolute() for path in paths]
        self._parse = parse
        self._contents: list[bytes] = []
        self._complaint = ""
        self._load()

    def current(self) -> Value:
        try:
            self._load()
            self._complaint = ""
        except ValueError as error:
            if str(error) != self._complaint:
                log.warning("keeping the earlier credentials: %s", error)
            self._complaint = str(error)
        return self._value

    def _load(self) -> None:
        try:
            if (contents := [path.read_bytes() for path in self._paths]) != self._contents:
                self._value = self._parse(*contents)
                self._contents = contents
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            where = getattr(error, "filename", None) or ", ".join(map(str, self._paths))
            raise ValueError(f"cannot use {where}: {cause}") from None


def _parse_tokens(content: bytes) -> list[str]:
    lines = [line.strip() for line in content.decode("utf-8-sig", "replace").splitlines()]
    lines = [line for line in lines if line and not line.startswith("#")]
    for line in lines or [""]:
        if not (
            _MIN_TOKEN_CHARACTERS <= len(line) <= _MAX_TOKEN_CHARACTERS
            and line.isascii()
            and line.isprintable()
        ):
            raise ValueError(
                f"a token is a line of {_MIN_TOKEN_CHARACTERS} to {_MAX_TOKEN_CHARACTERS} ASCII characters, "
                "such as `openssl rand -hex 32` prints"
            )
    return lines


def _parse_certificates(
    paths: Sequence[File], authority: bytes, chain: bytes | None = None, key: bytes | None = None
) -> Certificates:
    """gRPC would accept a key of another certificate here, and then fail every handshake."""
    contexts = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for context in contexts:
        context.load_verify_locations(paths[0])
        # As with gRPC, the fleet's CA may be an intermediate one.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if len(paths) > 1:
            context.load_cert_chain(paths[1], paths[2], password="")
    return Certificates(authority, chain, key, *contexts)

"""Where a client's node is."""

import os
import re
from pathlib import Path
from typing import Any

import grpc

from kvrouterd_client._protocol.arguments import text
from kvrouterd_client._protocol.credentials import Credentials, call_metadata, new_channel
from kvrouterd_client._protocol.wire import GRPC_OPTIONS, unix_target

DEFAULT_STATE_DIR = "/dev/shm/kvrouterd"
SOCKET_NAME = "node.sock"
DEFAULT_ADDRESS = f"unix:{DEFAULT_STATE_DIR}/{SOCKET_NAME}"

_MAX_SOCKET_PATH_BYTES = 107


class Endpoint:
    """A node's address, with the credentials for it."""

    def __init__(self, address: str, credentials: Credentials | None) -> None:
        if not isinstance(credentials, Credentials | None):
            raise ValueError(f"credentials must be Credentials, not {type(credentials).__name__}")
        self._address = text("address", address)
        self._credentials = credentials or Credentials()
        self.socket_path: Path | None = None
        scheme, _, path = address.partition(":")
        if scheme == "unix" and path.strip("/") and "\0" not in path:
            self.socket_path = Path(os.path.expanduser(path.removeprefix("//"))).absolute()
            if len(os.fsencode(self.socket_path)) > _MAX_SOCKET_PATH_BYTES:
                raise ValueError(
                    f"socket path {self.socket_path} "
                    f"is longer than the limit of {_MAX_SOCKET_PATH_BYTES} bytes"
                )
        elif not re.fullmatch(r"([\w.-]+|\[[\w:.]+\]):\d{1,5}", address):
            raise ValueError(
                f"address {address!r} must name the node's socket, as in unix:/path/node.sock, "
                "or the HOST:PORT of its --client-listen"
            )

    def __str__(self) -> str:
        return f"unix:{self.socket_path}" if self.socket_path else self._address

    def open_channel(self) -> Any:
        if self.socket_path:
            return grpc.insecure_channel(unix_target(self.socket_path), options=GRPC_OPTIONS)
        return new_channel(grpc, self._address, self._credentials, GRPC_OPTIONS)

    def metadata(self) -> tuple[tuple[str, str], ...]:
        return call_metadata(self._credentials)

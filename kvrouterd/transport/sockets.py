"""Cuts an endpoint's TCP sockets, for which UCX has no call.

UCX 1.21 keeps a closed endpoint's socket until the peer closes its end too. If it still has bytes to send by
then, it frees the socket's state and goes on using it. A socket that has failed is closed at once, safely.
"""

import contextlib
import ctypes
import os
import re
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

# The size of a ucp_ep_t, among whose words are the addresses of its lanes.
_ENDPOINT_WORDS = 8
_DISCARD_UNSENT = struct.pack("ii", 1, 0)


def cut_sockets(epoll_descriptor: int, endpoint_address: int) -> bool:
    """Returns whether there were any. The worker watches each socket under the address of its lane."""
    lanes = set((ctypes.c_uint64 * _ENDPOINT_WORDS).from_address(endpoint_address)) - {0}
    found = []
    with contextlib.suppress(OSError):  # Out of descriptors.
        found = [descriptor for descriptor, data in _watched(epoll_descriptor) if data in lanes]
    for descriptor in found:
        borrowed = socket.socket(fileno=descriptor)
        with contextlib.suppress(OSError):
            borrowed.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _DISCARD_UNSENT)
            borrowed.shutdown(socket.SHUT_RDWR)
        borrowed.detach()
    return bool(found)


def _watched(epoll_descriptor: int) -> Iterator[tuple[int, int]]:
    """Each socket in an epoll set and those within it, with its event data."""
    listing = Path(f"/proc/self/fdinfo/{epoll_descriptor}").read_text()
    for descriptor, data in re.findall(r"tfd: +(\d+) .* data: +(\w+)", listing):
        if (kind := os.readlink(f"/proc/self/fd/{descriptor}")).startswith("socket:"):
            yield int(descriptor), int(data, 16)
        elif kind == "anon_inode:[eventpoll]":
            yield from _watched(int(descriptor))

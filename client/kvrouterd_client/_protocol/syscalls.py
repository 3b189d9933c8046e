"""System calls that never block, made without giving up the GIL.

Python's own wrappers release it. Beside an engine that runs Python, getting it back takes 5 ms each time.
"""

import ctypes
import os
import platform
import select
import socket
import struct

_libc = ctypes.PyDLL(None, use_errno=True)
_libc.send.argtypes = _libc.recv.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int]
_libc.send.restype = _libc.recv.restype = ctypes.c_ssize_t

_AT_ONCE = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_EPOLL_CTL_MOD = 3
# Linux packs this structure on x86-64 alone.
_EPOLL_EVENT = struct.Struct("=IQ" if platform.machine() == "x86_64" else "@IQ")


def send(connection: socket.socket, data: bytes) -> int:
    return _checked(_libc.send(connection.fileno(), data, len(data), _AT_ONCE))


def receive(connection: socket.socket, buffer: "ctypes.Array[ctypes.c_char]") -> bytes:
    size_bytes = _checked(_libc.recv(connection.fileno(), buffer, len(buffer), _AT_ONCE))
    return bytes(memoryview(buffer)[:size_bytes])


def fcntl(descriptor: int, command: int, argument: bytes) -> None:
    """For a command that only reads its argument."""
    _checked(_libc.fcntl(descriptor, command, argument))


def modify_watch(poll: select.epoll, descriptor: int, events: int) -> None:
    _checked(
        _libc.epoll_ctl(poll.fileno(), _EPOLL_CTL_MOD, descriptor, _EPOLL_EVENT.pack(events, descriptor))
    )


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result

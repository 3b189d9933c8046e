"""systemd's notification protocol: one datagram for each message. Outside systemd it does nothing."""

import asyncio
import logging
import os
import socket

log = logging.getLogger(__name__)

_PINGS_PER_TIMEOUT = 4


def notify(message: str) -> None:
    if not (path := os.environ.get("NOTIFY_SOCKET")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sender:
            sender.sendto(message.encode(), "\0" + path[1:] if path.startswith("@") else path)
    except OSError as error:
        log.warning("cannot notify systemd: %s", error)


async def feed_watchdog() -> None:
    """Runs on the event loop, so that a stuck loop gets the daemon restarted."""
    timeout_us, own = os.environ.get("WATCHDOG_USEC", ""), str(os.getpid())
    while timeout_us.isdecimal() and int(timeout_us) and os.environ.get("WATCHDOG_PID", own) == own:
        notify("WATCHDOG=1")
        await asyncio.sleep(int(timeout_us) / 1e6 / _PINGS_PER_TIMEOUT)

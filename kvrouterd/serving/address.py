"""A host and a port."""

import ipaddress
import re
from typing import NamedTuple

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<name>[\w.-]{1,253})):(?P<port>\d{1,5})", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = _ADDRESS.fullmatch(text)
        if not match:
            raise ValueError(f"{text[:300]!r} is not HOST:PORT, such as 127.0.0.1:7400 or [::1]:7400")
        if not 0 < (port := int(match["port"])) < 1 << 16:
            raise ValueError(f"the port of {text!r} must be between 1 and 65535")
        return cls(match["ipv6"] or match["name"], port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return self.host == "localhost" or bool((ip := self._ip()) and ip.is_loopback)

    @property
    def is_numeric(self) -> bool:
        return self._ip() is not None

    @property
    def is_wildcard(self) -> bool:
        return bool((ip := self._ip()) and ip.is_unspecified)

    @property
    def local(self) -> "Address":
        """Where this machine reaches a listener at this address."""
        return self._replace(host="::1" if ":" in self.host else "127.0.0.1") if self.is_wildcard else self

    def _ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

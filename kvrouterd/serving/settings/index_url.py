"""The URL of a shared index. No error quotes it, since any part of a mistyped one may be the password."""

import re
from dataclasses import dataclass
from typing import Literal
from urllib.parse import parse_qsl, unquote, urlencode

from kvrouterd.serving.address import Address
from kvrouterd.serving.settings.fields import Kind

_URL = re.compile(
    r"(?P<scheme>rediss?)(?P<sentinel>\+sentinel)?://(?:(?P<login>[^/?#]*)@)?"
    r"(?P<hosts>[^/?#@]*)(?P<path>/[^?#@]*)?(?:\?(?P<query>[^#]*))?"
)
_ESCAPE_ADVICE = "In a password, percent-encode each of / ? # & %, or use --index-password-file"


@dataclass(frozen=True, repr=False)
class IndexUrl:
    scheme: str
    # The Sentinels, one server, or any servers of a cluster.
    addresses: tuple[Address, ...]
    # The name under which Sentinels know the primary. Empty without Sentinel.
    service: str
    database: int
    username: str
    password: str
    # For redis-py, such as ssl_ca_certs.
    options: dict[str, str]

    def __str__(self) -> str:
        options = {name: "***" if "pass" in name.lower() else value for name, value in self.options.items()}
        return "".join(
            [
                f"{self.scheme}+sentinel://" if self.service else f"{self.scheme}://",
                "***@" if self.username or self.password else "",
                ",".join(map(str, self.addresses)),
                f"/{self.service}" if self.service else "",
                f"/{self.database}" if self.database else "",
                f"?{urlencode(options, safe='*/')}" if options else "",
            ]
        )

    __repr__ = __str__


def parse_index_url(text: str) -> IndexUrl | Literal["memory"]:
    if text == "memory":
        return "memory"
    if not re.match(r"rediss?(\+sentinel)?://", text):
        raise ValueError(
            "it must be `memory`, or a URL that starts with redis://, rediss://, "
            "redis+sentinel:// or rediss+sentinel://"
        )
    if not (url := _URL.fullmatch(text)):
        raise ValueError(f"the URL has a # or a misplaced @. {_ESCAPE_ADVICE}")
    options = _options(url["query"] or "")
    path = [unquote(part) for part in (url["path"] or "").split("/") if part]
    if url["sentinel"] and not path:
        raise ValueError("the URL must end with the primary's name, as in redis+sentinel://HOST:26379/NAME")
    service = path.pop(0) if url["sentinel"] else ""
    database = options.pop("db", "/".join(path) or "0")
    if not re.fullmatch(r"[0-9]{1,9}", database):
        raise ValueError("the URL's database must be a number, as in redis://HOST:6379/0")
    username, _, password = map(unquote, (url["login"] or "").partition(":"))
    in_query = options.pop("username", ""), options.pop("password", "")
    addresses = tuple(_address(host, 26379 if service else 6379) for host in url["hosts"].split(","))
    return IndexUrl(
        scheme=url["scheme"],
        addresses=addresses,
        service=service,
        database=int(database),
        username=username or in_query[0],
        password=password or in_query[1],
        options=options,
    )


def _options(query: str) -> dict[str, str]:
    if not all(re.match(r"[\w%]+=", option) for option in query.split("&") if option):
        raise ValueError(f"each option of the URL must be NAME=VALUE. {_ESCAPE_ADVICE}")
    return dict(parse_qsl(query))


def _address(text: str, default_port: int) -> Address:
    text = text.strip()
    if not text or text.startswith(":"):
        text = f"localhost{text}"
    try:
        return Address.parse(text.lower() if re.search(r":\d+$", text) else f"{text.lower()}:{default_port}")
    except ValueError:
        raise ValueError(
            f"each server in the URL must be HOST or HOST:PORT, with a port from 1 to 65535. {_ESCAPE_ADVICE}"
        ) from None


INDEX_URL = Kind("URL", parse_index_url)

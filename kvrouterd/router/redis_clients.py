"""Makes redis-py's clients, with the options and credentials of an index's URL."""

from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.credentials import CredentialProvider
from redis.exceptions import AuthenticationError, RedisClusterException, RedisError

from kvrouterd.errors import SettingsError
from kvrouterd.serving.address import Address
from kvrouterd.serving.settings.index_url import IndexUrl
from kvrouterd.serving.settings.password_file import PasswordFile

CLIENT_ERRORS = (RedisError, RedisClusterException, OSError)
TIMEOUT_S = 0.8


class Clients:
    def __init__(self, url: IndexUrl, password_file: Path | None) -> None:
        self._url = url
        self._login = _Login(url, password_file) if url.username or url.password or password_file else None
        try:
            self.new(Redis, url.addresses[0]).connection_pool.make_connection()
        except (TypeError, ValueError, AttributeError, RedisError) as error:
            raise SettingsError(f"--index has an option that redis-py refuses: {error}") from None

    def new(self, kind: Any, address: Address) -> Any:
        """`kind` is Redis or RedisCluster. The client has not connected yet."""
        url = self._url
        return kind.from_url(
            f"{url.scheme}://{address}/{url.database}?{urlencode(url.options)}",
            credential_provider=self._login,
            socket_timeout=TIMEOUT_S,
            socket_connect_timeout=TIMEOUT_S,
            # One retry, for a pooled connection that a restart broke.
            retry=Retry(NoBackoff(), 1),
            max_connections=4096,
        )


class _Login(CredentialProvider):
    """Each new connection asks it, so a new password needs no restart."""

    def __init__(self, url: IndexUrl, password_file: Path | None) -> None:
        self._url = url
        self._file = PasswordFile(password_file) if password_file else None

    def get_credentials(self) -> tuple[str] | tuple[str, str]:
        password = self._file.current() if self._file else self._url.password
        return (self._url.username, password) if self._url.username else (password,)

    async def get_credentials_async(self) -> tuple[str] | tuple[str, str]:
        return self.get_credentials()


def describe(error: Exception) -> str:
    if isinstance(error, AuthenticationError):
        return "the password or user name is missing or wrong"
    # A server that does not know a command quotes its arguments, which for a login include the password.
    # A pipeline's error starts with the whole script.
    return str(error).partition(", with args beginning")[0][-300:] or type(error).__name__

"""Every setting of the daemons. Each is a flag, a variable, a key of the file and a row of the docs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kvrouterd.errors import SettingsError
from kvrouterd.serving.address import Address
from kvrouterd.serving.settings.fields import Derived, choice, keyed, repeated, setting, settings_of
from kvrouterd.serving.settings.index_url import INDEX_URL, IndexUrl
from kvrouterd.serving.settings.password_file import PasswordFile
from kvrouterd.serving.settings.values import (
    ADDRESS,
    AGE,
    COUNT,
    DEVICE,
    DIRECTORY,
    DURATION,
    FILE,
    HTTP_URL,
    NAME,
    NUMA_NODE,
    OBJECT_STORE_URL,
    PORT,
    SIZE,
    SWITCH,
    TEXT,
    WEIGHT,
)
from kvrouterd.serving.weights import Weights
from kvrouterd_client._protocol.credentials import DEFAULT_TLS_NAME, Credentials
from kvrouterd_client._protocol.endpoint import DEFAULT_STATE_DIR, SOCKET_NAME
from kvrouterd_client._protocol.identity import EVENT_HASH_PARTS

# A URL may have a comma of its own.
_BEFORE_URL = r",(?=\s*\w+://)"


@dataclass(frozen=True, kw_only=True)
class CredentialSettings:
    token_file: Path | None = setting(
        FILE, None, "The fleet's shared tokens, one to a line. The first is sent, and all are accepted."
    )
    tls_ca: Path | None = setting(
        FILE, None, "The certificate of the fleet's CA, in PEM. Giving it turns TLS on."
    )
    tls_cert: Path | None = setting(
        FILE, None, "This process's certificate, used both as a server and as a client."
    )
    tls_key: Path | None = setting(FILE, None, "The private key of --tls-cert.")
    tls_name: str = setting(NAME, DEFAULT_TLS_NAME, "The DNS name that each daemon's certificate must have.")

    def credentials(self) -> Credentials:
        try:
            return Credentials(
                token_file=self.token_file,
                tls_ca=self.tls_ca,
                tls_cert=self.tls_cert,
                tls_key=self.tls_key,
                tls_name=self.tls_name,
            )
        except ValueError as error:
            raise SettingsError(str(error)) from None


@dataclass(frozen=True, kw_only=True)
class DaemonSettings(CredentialSettings):
    listen: Address
    http: Address
    mutual_tls: bool = setting(SWITCH, "true", "With TLS on, callers must have a certificate too.")
    insecure: bool = setting(
        SWITCH, "false", "Allow serving beyond loopback with neither a token nor mutual TLS."
    )
    log_level: str = setting(
        choice("debug", "info", "warning", "error"),
        "info",
        "The least severe level that is logged. Logs go to standard error.",
    )
    log_format: str = setting(
        choice("text", "json"), "text", "The format of logs. Both formats have one line for each record."
    )

    def __post_init__(self) -> None:
        if len({not self.tls_ca, not self.tls_cert, not self.tls_key}) > 1:
            raise SettingsError("TLS needs all of --tls-ca, --tls-cert and --tls-key")
        if self.token_file or (self.tls_ca and self.mutual_tls) or self.insecure:
            return
        for each in settings_of(self):
            address = getattr(self, each.field)
            if self._serves_calls(each.name) and address and not address.is_loopback:
                raise SettingsError(
                    f"--{each.name} {address} is beyond loopback, and there is no authentication: "
                    "give --token-file or mutual TLS, or --insecure if the network is trusted"
                )

    def _serves_calls(self, name: str) -> bool:
        return name.endswith("listen")


@dataclass(frozen=True, kw_only=True)
class RouterSettings(DaemonSettings):
    listen: Address = setting(ADDRESS, "127.0.0.1:7400", "Serves nodes and gateways over gRPC.")
    http: Address = setting(
        ADDRESS, "127.0.0.1:7401", "Serves /metrics, /healthz, /readyz and the JSON routing API."
    )
    https: Address | None = setting(
        ADDRESS, None, "With TLS on, the JSON routing API is served only at this address."
    )
    tcp_port: int = setting(
        PORT, "0", "A port for nodes' lookups, which is quicker than gRPC. 0 takes any free port."
    )
    node_expiry_s: float = setting(DURATION, "10s", "Forget a node that is silent this long.", "node-expiry")
    index_url: IndexUrl | Literal["memory"] = setting(
        INDEX_URL,
        "memory",
        "Where the index of pages is kept: memory, redis://HOST:PORT for Valkey or Redis, "
        "or redis+sentinel://HOST:PORT,HOST:PORT/NAME.",
        "index",
    )
    index_password_file: Path | None = setting(
        FILE, None, "The password of the index's servers. It is read again for each new connection."
    )
    sentinel_password_file: Path | None = setting(
        FILE, None, "The password of the Sentinels in --index, if they ask for one."
    )
    weight_engine: float = setting(
        WEIGHT,
        str(Weights.engine),
        "What 512 tokens in an engine's own cache add to its node's routing score.",
    )
    weight_host: float = setting(
        WEIGHT, str(Weights.host), "What 512 tokens in a node's memory add to its routing score."
    )
    weight_disk: float = setting(
        WEIGHT, str(Weights.disk), "What 512 tokens on a node's disk add to its routing score."
    )
    weight_load: float = setting(
        WEIGHT, str(Weights.load), "What each running request subtracts from a node's routing score."
    )
    weight_distance: float = setting(
        WEIGHT,
        str(Weights.distance),
        "When choosing a node to read from, another host counts as N requests, and another zone as 2N.",
    )

    def __post_init__(self) -> None:
        if self.https and not self.tls_ca:
            raise SettingsError("--https needs --tls-ca, --tls-cert and --tls-key")
        self._check_index_passwords()
        super().__post_init__()

    def _check_index_passwords(self) -> None:
        url = self.index_url
        if self.index_password_file and url == "memory":
            raise SettingsError("--index-password-file needs --index with the URL of a server")
        if self.index_password_file and url != "memory" and url.password:
            raise SettingsError("--index has a password, and so has --index-password-file: give only one")
        if self.sentinel_password_file and (url == "memory" or not url.service):
            raise SettingsError("--sentinel-password-file needs --index with a redis+sentinel:// URL")
        for path in filter(None, (self.index_password_file, self.sentinel_password_file)):
            PasswordFile(path)

    def _serves_calls(self, name: str) -> bool:
        return name == ("https" if self.tls_ca else "http") or super()._serves_calls(name)

    @property
    def weights(self) -> Weights:
        return Weights(
            self.weight_engine, self.weight_host, self.weight_load, self.weight_distance, self.weight_disk
        )


@dataclass(frozen=True, kw_only=True)
class NodeSettings(DaemonSettings):
    listen: Address = setting(ADDRESS, "127.0.0.1:7410", "Serves other nodes over gRPC.")
    http: Address = setting(ADDRESS, "127.0.0.1:7411", "Serves /metrics, /healthz and /readyz.")
    advertise: Address = setting(
        ADDRESS,
        Derived("--listen", lambda above: above["listen"]),
        "The address at which other nodes reach this one.",
    )
    routers: Sequence[Address] = setting(
        repeated(ADDRESS),
        None,
        "A router, or a DNS name for several. Without a router, the node is a local cache.",
        "router",
    )
    state_dir: Path = setting(
        DIRECTORY,
        str(DEFAULT_STATE_DIR),
        "The folder for the host pool. Put it on tmpfs, and give each node its own.",
    )
    socket: Path = setting(
        FILE,
        Derived(f"{SOCKET_NAME} in --state-dir", lambda above: above["state_dir"] / SOCKET_NAME),
        "The Unix socket to which engines connect.",
    )
    file_mode: str = setting(
        choice("600", "660", "666"),
        "600",
        "Who may use the socket and the pool: the node's user (600), its group too (660) or anyone (666).",
    )
    host_pool_bytes: int = setting(
        SIZE,
        "1GiB",
        "Host memory for the pages of all models. The node allocates it at its start.",
        "host-pool",
    )
    gpu_pool_bytes: Mapping[str, int] = setting(
        keyed(DEVICE, SIZE), None, "Memory for pages on a GPU, as in cuda:0=8GiB. It needs torch.", "gpu-pool"
    )
    disk_pool_bytes: Mapping[Path, int] = setting(
        keyed(DIRECTORY, SIZE),
        None,
        "One folder, and its size, for pages that are evicted from memory.",
        "disk-pool",
    )
    object_store_url: str = setting(
        OBJECT_STORE_URL,
        "",
        "A tier below disk that all nodes share: s3://BUCKET/PREFIX or file:///FOLDER.",
        "object-store",
    )
    object_store_bytes: int = setting(
        SIZE, "100GiB", "The most that the whole object store may hold.", "object-store-size"
    )
    object_age_s: float = setting(
        AGE, "30d", "Objects that are older than this are deleted.", "object-store-age"
    )
    object_bytes_per_s: int = setting(
        SIZE, "64MiB", "The most that this node writes to the object store in a second.", "object-store-rate"
    )
    object_quota_bytes: Mapping[str, int] = setting(
        keyed(NAME, SIZE),
        None,
        "A tenant's limit in the object store, in place of its --tenant-quota.",
        "object-store-quota",
    )
    numa_node: int | None = setting(
        NUMA_NODE, None, "Run on this NUMA node's CPUs, and keep the host pool in its memory."
    )
    start_empty: bool = setting(SWITCH, "false", "Discard the pages and pins that the last run left.")
    release_on_stop: bool = setting(
        SWITCH, "false", "Free the host pool at a clean stop, instead of keeping it for a restart."
    )
    eviction: str = setting(
        choice("lru", "frequency"), "lru", "The policy that chooses which pages a full pool evicts."
    )
    quota_bytes: Mapping[str, int] = setting(
        keyed(NAME, SIZE), None, "The most memory that a tenant's pages may take.", "tenant-quota"
    )
    client_listen: Address | None = setting(
        ADDRESS, None, "Serves clients that cannot reach the socket, and sends their pages over gRPC."
    )
    verify_checksums: bool = setting(
        SWITCH,
        "true",
        "Have clients check what they load. Without it, flipped bits reach the model.",
        "checksums",
    )
    transport: str = setting(
        choice("ucx", "tcp"),
        "ucx",
        "How pages move between nodes. Two nodes that both have tcp use plain TCP, and others use UCX.",
    )
    tcp_port: int = setting(
        PORT,
        Derived("--listen's port + 2", lambda above: (above["listen"].port + 2) % (1 << 16)),
        "The port for --transport tcp, on the host of --listen. 0 takes any free port.",
    )
    allow_plaintext_pages: bool = setting(
        SWITCH,
        "false",
        "With --transport tcp and TLS, allow unencrypted UCX links to nodes that have only UCX.",
    )
    require_rdma: bool = setting(
        SWITCH, "false", "Refuse to start without RDMA, and refuse each link that would use TCP."
    )

    @property
    def memory_pools_bytes(self) -> int:
        return self.host_pool_bytes + sum(self.gpu_pool_bytes.values())

    @property
    def needs_cuda(self) -> bool:
        return any(device != "cpu" for device in self.gpu_pool_bytes)

    @property
    def may_use_ucx(self) -> bool:
        return self.transport == "ucx" or not self.tls_ca or self.allow_plaintext_pages

    span_gaps: bool = setting(
        SWITCH,
        "false",
        "Let other nodes send scattered pages with the small gaps between them, instead of packing them.",
    )
    host: str = setting(
        TEXT, "", "This node's machine. Reading from a node with the same label is preferred.", "host-label"
    )
    zone: str = setting(
        TEXT, "", "This node's zone. After the same host, the same zone is preferred.", "zone-label"
    )
    engine_urls: Sequence[str] = setting(
        repeated(HTTP_URL, _BEFORE_URL),
        None,
        "The URL at which gateways reach one of this node's engines.",
        "engine-url",
    )
    engine_model: str = setting(
        NAME, "", "The model that this node's engines serve, if no connector reports it."
    )
    engine_events: Sequence[str] = setting(
        repeated(TEXT, _BEFORE_URL),
        None,
        "The ZMQ endpoint of each engine's KV events, in the order of --engine-url.",
    )
    engine_events_bind: bool = setting(
        SWITCH, "false", "Listen at --engine-events instead of connecting, for an engine that connects."
    )
    engine: str = setting(
        choice(*EVENT_HASH_PARTS),
        "vllm",
        "The kind of engine that sends the KV events, if no connector reports it.",
    )

    def __post_init__(self) -> None:
        if len(set(self.engine_events)) < len(self.engine_events):
            raise SettingsError("--engine-events has an endpoint twice: give each engine its own")
        if self.require_rdma and self.transport == "tcp":
            raise SettingsError("--require-rdma needs --transport ucx: drop one of the two")
        if len(self.disk_pool_bytes) > 1:
            raise SettingsError("--disk-pool takes one folder: stripe several disks under one file system")
        if self.disk_pool_bytes and not self.verify_checksums:
            raise SettingsError("--disk-pool needs checksums, which are what makes it safe after a crash")
        if self.object_store_url and not self.verify_checksums:
            raise SettingsError("--object-store needs checksums, since nothing else checks what it returns")
        if self.advertise.is_wildcard:
            raise SettingsError(
                f"cannot advertise the wildcard {self.advertise}: give --advertise an address to reach"
            )
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class GatewaySettings(DaemonSettings):
    listen: Address = setting(ADDRESS, "127.0.0.1:8080", "Takes OpenAI requests. The engines check API keys.")
    http: Address = setting(
        ADDRESS,
        "127.0.0.1:7431",
        "Serves /metrics, /healthz, /readyz, and the JSON API for status and explain.",
    )
    https: Address | None = setting(
        ADDRESS, None, "With TLS on, the JSON API is served only at this address."
    )
    picker_listen: Address | None = setting(
        ADDRESS, None, "Serves Envoy as an Endpoint Picker. Like --listen, it takes no token."
    )
    routers: Sequence[Address] = setting(
        repeated(ADDRESS),
        None,
        "A router, or a DNS name for several. Without one, a prompt goes where its prefix went before.",
        "router",
    )
    engine_urls: Sequence[str] = setting(
        repeated(HTTP_URL), None, "An engine to use in addition to those that the nodes report.", "engine-url"
    )
    prefill_urls: Sequence[str] = setting(
        repeated(HTTP_URL), None, "An engine that computes prompts for the others to decode.", "prefill-url"
    )
    tenant: str = setting(NAME, "", "Of the engines that nodes report, use only those of this tenant.")
    engine_key_file: Path | None = setting(
        FILE,
        None,
        "The engines' API key, for the gateway's own checks. A forwarded request keeps its caller's key.",
    )
    tokenizers: Sequence[str] = setting(
        repeated(NAME),
        None,
        "Tokenize in the gateway, which is quicker than in engines. Give a hub id or folder, or MODEL=ID.",
        "tokenizer",
    )
    weight_cache: float = setting(
        WEIGHT, "32", "How many queued tokens a request may wait behind to avoid computing one token."
    )
    max_requests: int = setting(
        COUNT, "4096", "The most requests in flight. Further requests get status 429."
    )
    max_body_bytes: int = setting(
        SIZE, "32MiB", "The largest request body. A larger request gets status 413.", "max-body"
    )
    engine_timeout_s: float = setting(
        DURATION, "10m", "The longest that an engine may be silent during a request.", "engine-timeout"
    )
    drain_s: float = setting(
        DURATION, "60s", "How long requests in flight may go on after SIGTERM.", "drain-timeout"
    )

    @property
    def role_by_url(self) -> dict[str, str]:
        return dict.fromkeys(self.engine_urls, "") | dict.fromkeys(self.prefill_urls, "prefill")

    @property
    def tokenizer_by_model(self) -> dict[str, str]:
        return {model: name for model, _, name in (each.rpartition("=") for each in self.tokenizers)}

    def __post_init__(self) -> None:
        if self.https and not self.tls_ca:
            raise SettingsError("--https needs --tls-ca, --tls-cert and --tls-key")
        if len(self.tokenizer_by_model) < len(self.tokenizers):
            raise SettingsError("give each --tokenizer its own model, as MODEL=TOKENIZER")
        for url in self.role_by_url:
            if not url or url.endswith("/v1"):
                raise SettingsError(f"an engine's URL is its root, such as http://10.0.0.5:8000, not {url!r}")
        super().__post_init__()

    def _serves_calls(self, name: str) -> bool:
        return name == ("https" if self.tls_ca else "http")


SCHEMAS: dict[str, type[DaemonSettings]] = {
    "node": NodeSettings,
    "router": RouterSettings,
    "gateway": GatewaySettings,
}

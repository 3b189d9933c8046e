"""Every setting of the daemons. Each is a flag, a variable, a key of the file and a row of the docs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvrouterd.errors import SettingsError
from kvrouterd.serving.address import Address
from kvrouterd.serving.settings.fields import Derived, choice, keyed, repeated, setting, settings_of
from kvrouterd.serving.settings.values import (
    ADDRESS,
    COUNT,
    DEVICE,
    DIRECTORY,
    DURATION,
    FILE,
    HTTP_URL,
    INDEX_URL,
    NAME,
    NUMA_NODE,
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
    tls_ca: Path | None = setting(FILE, None, "Turns TLS on: the fleet's certificate authority, in PEM.")
    tls_cert: Path | None = setting(FILE, None, "This end's certificate, as a server and as a client.")
    tls_key: Path | None = setting(FILE, None, "Its private key.")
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
        choice("debug", "info", "warning", "error"), "info", "Logs go to standard error."
    )
    log_format: str = setting(choice("text", "json"), "text", "Either has one line for each record.")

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
        ADDRESS, "127.0.0.1:7401", "Serves /metrics, /healthz, /readyz, and routing as JSON."
    )
    https: Address | None = setting(
        ADDRESS, None, "With TLS on, routing as JSON is served here, and only here."
    )
    tcp_port: int = setting(
        PORT, "0", "Where nodes ask more quickly than over gRPC, if they can reach it. 0 takes any free port."
    )
    node_expiry_s: float = setting(DURATION, "10s", "Forget a node that is silent this long.", "node-expiry")
    index_url: str = setting(INDEX_URL, "memory", "Or redis://HOST:PORT, for Valkey or Redis.", "index")
    weight_engine: float = setting(
        WEIGHT, str(Weights.engine), "The worth of 512 tokens in the engine's own cache."
    )
    weight_host: float = setting(WEIGHT, str(Weights.host), "The worth of 512 tokens in a node's memory.")
    weight_disk: float = setting(WEIGHT, str(Weights.disk), "The worth of 512 tokens on a node's disk.")
    weight_load: float = setting(
        WEIGHT, str(Weights.load), "The cost of each request that a node is busy with."
    )
    weight_distance: float = setting(
        WEIGHT,
        str(Weights.distance),
        "In choosing a source: the requests of load that a step further away is worth.",
    )

    def __post_init__(self) -> None:
        if self.https and not self.tls_ca:
            raise SettingsError("--https needs --tls-ca, --tls-cert and --tls-key")
        super().__post_init__()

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
        ADDRESS, Derived("--listen", lambda above: above["listen"]), "Where other nodes reach this one."
    )
    routers: Sequence[Address] = setting(
        repeated(ADDRESS),
        None,
        "A name may stand for several. Without one, the node is a local cache.",
        "router",
    )
    state_dir: Path = setting(
        DIRECTORY, str(DEFAULT_STATE_DIR), "Holds the pool. Put it on tmpfs, one node to a folder."
    )
    socket: Path = setting(
        FILE,
        Derived(f"{SOCKET_NAME} in --state-dir", lambda above: above["state_dir"] / SOCKET_NAME),
        "Serves engines.",
    )
    file_mode: str = setting(
        choice("600", "660", "666"),
        "600",
        "The mode of the socket and the pool: for the node's user, its group too, or anyone.",
    )
    host_pool_bytes: int = setting(
        SIZE, "1GiB", "Memory for the pages of all models, taken at start.", "host-pool"
    )
    gpu_pool_bytes: Mapping[str, int] = setting(
        keyed(DEVICE, SIZE), None, "Memory on a GPU, as in cuda:0=8GiB. It needs torch.", "gpu-pool"
    )
    disk_pool_bytes: Mapping[Path, int] = setting(
        keyed(DIRECTORY, SIZE), None, "One folder for the pages that memory evicts.", "disk-pool"
    )
    numa_node: int | None = setting(
        NUMA_NODE, None, "Run on this NUMA node's CPUs, and keep the host pool in its memory."
    )
    start_empty: bool = setting(SWITCH, "false", "Discard the pages that the last run left.")
    release_on_stop: bool = setting(
        SWITCH, "false", "Free the host pool at a stop, in place of keeping it for a restart."
    )
    eviction: str = setting(choice("lru", "frequency"), "lru", "Which pages go first.")
    quota_bytes: Mapping[str, int] = setting(
        keyed(NAME, SIZE), None, "The most memory that a tenant's pages may take.", "tenant-quota"
    )
    client_listen: Address | None = setting(
        ADDRESS, None, "Serves clients that cannot reach the socket, with pages in the stream."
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
        "With tcp, links to nodes that have it too use the kernel's TCP directly.",
    )
    tcp_port: int = setting(
        PORT,
        Derived("--listen's port + 2", lambda above: (above["listen"].port + 2) % (1 << 16)),
        "Where --transport tcp takes links, on --listen's host. 0 takes any free port.",
    )
    allow_plaintext_pages: bool = setting(
        SWITCH, "false", "With --transport tcp and TLS, still use UCX for peers that have only that."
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

    span_gaps: bool = setting(SWITCH, "false", "Let owners send across small gaps in place of packing pages.")
    host: str = setting(TEXT, "", "Sources on the same host are preferred.", "host-label")
    zone: str = setting(TEXT, "", "Then those in the same zone.", "zone-label")
    engine_urls: Sequence[str] = setting(
        repeated(HTTP_URL, _BEFORE_URL), None, "Where gateways reach each of its engines.", "engine-url"
    )
    engine_model: str = setting(NAME, "", "The model that they serve, if no connector says so.")
    engine_events: Sequence[str] = setting(
        repeated(TEXT, _BEFORE_URL), None, "The ZMQ endpoint of each one's KV events, in the same order."
    )
    engine_events_bind: bool = setting(SWITCH, "false", "Listen there, for an engine that connects.")
    engine: str = setting(
        choice(*EVENT_HASH_PARTS), "vllm", "Whose events they are, if no connector says so."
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
        if self.advertise.is_wildcard:
            raise SettingsError(
                f"cannot advertise the wildcard {self.advertise}: give --advertise an address to reach"
            )
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class GatewaySettings(DaemonSettings):
    listen: Address = setting(ADDRESS, "127.0.0.1:8080", "Takes OpenAI requests. The engines check API keys.")
    http: Address = setting(
        ADDRESS, "127.0.0.1:7431", "Serves /metrics, /healthz, /readyz, and its status and plans as JSON."
    )
    https: Address | None = setting(
        ADDRESS, None, "With TLS on, status and plans are served here, and only here."
    )
    picker_listen: Address | None = setting(
        ADDRESS, None, "Serves Envoy as an Endpoint Picker. Like --listen, it takes no token."
    )
    routers: Sequence[Address] = setting(
        repeated(ADDRESS), None, "A name may stand for several. Without one, it routes by affinity.", "router"
    )
    engine_urls: Sequence[str] = setting(
        repeated(HTTP_URL), None, "An engine, beside those that the nodes name.", "engine-url"
    )
    prefill_urls: Sequence[str] = setting(
        repeated(HTTP_URL), None, "An engine that computes prompts for the others to decode.", "prefill-url"
    )
    tenant: str = setting(NAME, "", "Of the engines that nodes name, it uses only this tenant's.")
    engine_key_file: Path | None = setting(
        FILE, None, "The engines' API key, for its own checks. Requests always keep their caller's."
    )
    tokenizers: Sequence[str] = setting(
        repeated(NAME),
        None,
        "Tokenize here, which is quicker than in the engines: a hub id or folder, or MODEL=that.",
        "tokenizer",
    )
    weight_cache: float = setting(WEIGHT, "32", "How many tokens of queue it accepts to save computing one.")
    max_requests: int = setting(COUNT, "4096", "Requests in flight. Further ones get 429.")
    max_body_bytes: int = setting(SIZE, "32MiB", "A larger request gets 413.", "max-body")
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

"""What decides a page's bytes and is in no engine's hash: model, weights revision, dtype and KV format."""

import logging
import os
import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from kvrouterd_client import Cache, Client
from kvrouterd_client.connectors._core import Settings

log = logging.getLogger("kvrouterd_client")

_HUB_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})(/.*)?$")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors")
_ADAPTER_CONFIG = "adapter_config.json"
# Beside the weights, these say how a model computes its KV.
_MODEL_FILES = ("config.json", "params.json", "*quant*.json", "*.py")
_READ_BYTES = 8 << 20
_READ_THREADS = 8


@dataclass(frozen=True, kw_only=True)
class Namespace:
    """Picklable, so a scheduler can tell its workers. Gateways name it by `model` and `tenant` alone."""

    name: str
    revision: str
    tenant: str = ""
    kv_format: str = ""

    @classmethod
    def of(cls, settings: Settings, model: str, hub_revision: str | None = None) -> "Namespace":
        """`model` is a hub id or a folder. Without `settings.revision`, a folder's weights are read once."""
        path = _find(model, hub_revision)
        snapshot = _HUB_SNAPSHOT.search(path.as_posix()) if path else None
        name = snapshot[1].replace("--", "/") + (snapshot[3] or "") if snapshot else model
        revision = settings.revision or (snapshot[2] if snapshot else path and _fingerprint(path))
        if not revision:
            log.warning("kvrouterd cannot identify the weights of %s: set `revision` to share pages", model)
        return cls(
            name=settings.model or name, revision=revision or _random_revision(), tenant=settings.tenant
        )

    @property
    def model(self) -> str:
        return f"{self.name}@{self.revision}"

    def with_format(self, **facts: object) -> "Namespace":
        """Adds to the KV format: the engine, dtype, attention backend, pipeline stage and so on."""
        added = [f"{name}={value}" for name, value in facts.items()]
        return replace(self, kv_format=" ".join(filter(None, [self.kv_format, *added])))

    def after_update(self, version: str | None = None) -> "Namespace":
        """For new weights. Engines given the same `version` share pages again; without one, none do."""
        return replace(self, revision=version or _random_revision())

    def register(self, client: Client, *, shard: tuple[int, int], **layout: Any) -> Cache:
        return client.register(
            model=self.model, tenant=self.tenant, kv_format=self.kv_format, shard=shard, **layout
        )


def adapter_digest(adapter: str) -> str | None:
    """Of a LoRA adapter's weights and settings. None if they cannot be read."""
    try:
        return (
            xxh3_128(b"".join(map(_digest_file, files))).hexdigest() if (files := _files(adapter)) else None
        )
    except OSError:
        return None


def file_digest(path: str) -> str | None:
    """None if the file cannot be read."""
    try:
        return _digest_file(Path(path)).hex()
    except OSError:
        return None


def adapter_stamp(adapter: str) -> list[object]:
    """Cheap to take, and differs once any of the adapter's files has been written."""
    try:
        stats = [(file, file.stat()) for file in _files(adapter)]
    except OSError:
        return []
    return [(file, each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for file, each in stats]


def _files(adapter: str) -> list[Path]:
    folder = _find(os.path.expanduser(adapter), None, _ADAPTER_CONFIG)
    weights = sorted(f for f in folder.iterdir() if f.suffix in _WEIGHT_SUFFIXES) if folder else []
    return [*weights, folder / _ADAPTER_CONFIG] if folder and weights else []


def _random_revision() -> str:
    return f"random-{secrets.token_hex(16)}"


def _find(model: str, hub_revision: str | None, config_name: str = "config.json") -> Path | None:
    if Path(model).exists():
        return Path(model).absolute()
    try:
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(model, config_name, revision=hub_revision)
    except (ImportError, ValueError):
        return None
    return Path(config).parent if isinstance(config, str) else None


def _fingerprint(path: Path) -> str | None:
    """Of every byte, since a fine-tune may change any of them and keep names, sizes and headers."""
    weights = [path] if path.is_file() else sorted(f for f in path.iterdir() if f.suffix in _WEIGHT_SUFFIXES)
    if not weights:
        return None
    log.info("kvrouterd is reading the weights in %s to identify them: set `revision` to skip this", path)
    settings = [file for pattern in _MODEL_FILES for file in sorted(path.glob(pattern))]
    with ThreadPoolExecutor(_READ_THREADS) as threads:
        digests = threads.map(_digest_file, [*weights, *settings])
        return xxh3_128(b"".join(digests)).hexdigest()


def _digest_file(path: Path) -> bytes:
    digest = xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(_READ_BYTES):
            digest.update(chunk)
    return digest.digest()

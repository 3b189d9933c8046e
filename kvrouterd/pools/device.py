"""A GPU pool: memory that the node takes through torch, and that clients map by CUDA IPC."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from kvrouterd.errors import StartupError
from kvrouterd_client._protocol import cuda, pool_file
from kvrouterd_client._protocol.generated import engine_pb2
from kvrouterd_client._protocol.wire import Bytes

log = logging.getLogger(__name__)


class DevicePool:
    """On the device `cpu` it is a file, which lets a machine without a GPU run the same code."""

    def __init__(self, name: str, size_bytes: int, number: int, state_dir: Path) -> None:
        torch = _import_torch(name)
        self.device = torch.device(name)
        self.export = engine_pb2.DevicePool(number=number, size_bytes=size_bytes)
        try:
            if self.device.type == "cuda":
                # UCX works in the CUDA context that is current on the event loop's thread.
                torch.cuda.set_device(self.device)
                self.memory = torch.empty(size_bytes, dtype=torch.uint8, device=self.device)
                cuda.export_pool(self.memory, self.export)
            else:
                path = state_dir.absolute() / "cpu.pool"
                self.export.path = str(path)
                path.unlink(missing_ok=True)
                with path.open("w+b") as file:
                    os.posix_fallocate(file.fileno(), 0, size_bytes)
                    self.memory = torch.from_numpy(pool_file.map_file(file.fileno()))
        except (RuntimeError, OSError) as error:
            cause = str(error).partition("\n")[0]
            raise StartupError(f"--gpu-pool {name}: cannot take {size_bytes} bytes: {cause}") from None
        self.export.device = cuda.device_name(self.device)
        self._torch = torch

    def copy(self, target: Any, source: Any) -> None:
        """Between tensors or arrays, one of them in this pool. It is complete after `finish`."""
        if self.device.type == "cuda":
            # A copying thread starts on GPU 0, and would make a context there.
            self._torch.cuda.set_device(self.device)
        self._torch.as_tensor(target).copy_(self._torch.as_tensor(source))

    def finish(self) -> None:
        if self.device.type == "cuda":
            self._torch.cuda.synchronize(self.device)

    def close(self) -> None:
        if self.export.path:
            Path(self.export.path).unlink(missing_ok=True)


@contextmanager
def pinned(host_pages: Bytes) -> Iterator[None]:
    """Lets spills and promotions run at the speed of the GPU's link."""
    with ExitStack() as stack:
        try:
            cuda.pin(host_pages)
            stack.callback(cuda.unpin, host_pages)
        except RuntimeError as error:
            log.warning("cannot pin the host pool, so copies between it and a GPU pool are slower: %s", error)
        yield


def _import_torch(name: str) -> Any:
    try:
        import torch
    except ImportError:
        raise StartupError(f"--gpu-pool {name} needs torch: install it beside kvrouterd") from None
    if name != "cpu" and int(name.partition(":")[2]) >= (count := torch.cuda.device_count()):
        reason = "" if torch.version.cuda else ", and this build of torch has no CUDA"
        raise StartupError(f"--gpu-pool {name}: there is no such GPU: {count} are visible{reason}")
    return torch

"""The build's hooks. The client and the whole product share them."""

import os
import runpy
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

CLIENT = Path(__file__).resolve().parent


class NativeKernel(BuildHookInterface):
    """Adds the native kernel to a wheel. If it cannot be compiled, the wheel is pure Python."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build = runpy.run_path(str(CLIENT / "kernel/build.py"))
        self._scratch = tempfile.TemporaryDirectory()
        is_editable = version == "editable"
        output = CLIENT / build["MODULE_PATH"] if is_editable else Path(self._scratch.name, "kernel.so")
        try:
            build["compile_kernel"](output)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The native kernel was not built, so copies will use numpy: {error}")
            return
        if not is_editable:
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["force_include"][str(output)] = build["MODULE_PATH"]
            build_data.update(pure_python=False, tag=f"cp310-abi3-{platform}")

    def finalize(self, *_: object) -> None:
        self._scratch.cleanup()


class CudaRelease(MetadataHookInterface):
    """Chooses UCXX's build. It must be for torch's release of CUDA, and extras cannot replace a package."""

    def update(self, metadata: dict[str, Any]) -> None:
        release = os.environ.get("KVROUTERD_CUDA") or "13"
        if release not in ("12", "13"):
            raise ValueError(f"KVROUTERD_CUDA must be 12 or 13, not {release!r}")
        metadata["dependencies"] = [each.format(cuda=release) for each in self.config["dependencies"]]

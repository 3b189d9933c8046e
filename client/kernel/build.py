"""Compiles the native kernel. As a program, its arguments are the output file and extra compiler flags."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
# Within the client's folder, and within a wheel.
MODULE_PATH = "kvrouterd_client/_protocol/_kernel.abi3.so"


def compile_kernel(output: Path, *flags: str) -> None:
    """Honours CC and CFLAGS. Raises OSError if there is no compiler, and CalledProcessError if it fails."""
    command = [
        *shlex.split(os.environ.get("CC", "cc")),
        *("-std=gnu11", "-O3", "-Wall", "-Wextra", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"),
        f"-I{sysconfig.get_path('include')}",
        *shlex.split(os.environ.get("CFLAGS", "")),
        *flags,
        *sorted(map(str, SOURCES.glob("*.c"))),
        f"-o{output}",
    ]
    subprocess.run(command, check=True)


if __name__ == "__main__":
    try:
        compile_kernel(Path(sys.argv[1]), *sys.argv[2:])
    except OSError as error:
        sys.exit(f"cannot run the compiler: {error}")
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)

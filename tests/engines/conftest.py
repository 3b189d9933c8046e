import contextlib
from pathlib import Path

import pytest

SHARED_MEMORY = Path("/dev/shm")
ENGINE_PREFIXES = ("psm_", "sem.mp-", "sgl_shm_", "sglang_loads_")


@pytest.fixture(scope="module", autouse=True)
def no_shared_memory_is_left():
    """An engine that is stopped leaves its segments behind."""
    before = set(SHARED_MEMORY.iterdir())
    yield
    mapped_inodes = set()
    for maps in Path("/proc").glob("[0-9]*/maps"):
        with contextlib.suppress(OSError):
            mapped_inodes |= {
                int(line.split()[4]) for line in maps.read_text().splitlines() if "/dev/shm/" in line
            }
    for path in set(SHARED_MEMORY.iterdir()) - before:
        with contextlib.suppress(FileNotFoundError):
            if path.name.startswith(ENGINE_PREFIXES) and path.stat().st_ino not in mapped_inodes:
                path.unlink()

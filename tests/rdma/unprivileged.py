"""Runs a command of kvrouterd as a user whom the memlock limit binds."""

import ctypes
import os
import resource

from tests import forking

_NOBODY = 65534
_PR_SET_DUMPABLE = 4
_PR_SET_KEEPCAPS = 8
_CAPABILITY_VERSION = 0x20080522
_CAP_DAC_READ_SEARCH = 1 << 2


class Unprivileged(forking.ForkedDaemon):
    """A forked command, which owns `folder`."""

    def __init__(self, arguments, folder, memlock_bytes):
        if os.getuid() == 0:
            folder.parent.chmod(0o755)
            (folder / "log").touch()
            for path in (folder, folder / "log"):
                os.chown(path, _NOBODY, _NOBODY)
        self._process = forking._context.Process(
            target=_run, args=(arguments, folder / "log", dict(os.environ), memlock_bytes)
        )
        self._process.start()
        self.pid = self._process.pid


def _run(arguments, log_path, environment, memlock_bytes):
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (memlock_bytes, memlock_bytes))
    if os.getuid() == 0:
        libc = ctypes.CDLL(None)
        libc.prctl(_PR_SET_KEEPCAPS, 1)
        os.setgroups([])
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)
        # It may still read any file, since Python and the checkout may lie in root's home.
        capabilities = (ctypes.c_uint32 * 6)(_CAP_DAC_READ_SEARCH, _CAP_DAC_READ_SEARCH)
        assert libc.capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), capabilities) == 0
        libc.prctl(_PR_SET_DUMPABLE, 1)
    forking._run(arguments, log_path, environment)

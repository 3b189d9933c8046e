"""Starts daemons by forking a process that has imported them. Imports are most of what a start costs."""

import contextlib
import ctypes
import multiprocessing.forkserver
import os
import signal
import subprocess
import sys

from kvrouterd.cli.cluster import start_child

_PR_SET_PDEATHSIG = 1
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "kvrouterd.cli.main",
        "kvrouterd.cli.daemons",
        "kvrouterd.node.daemon",
        "kvrouterd.router.daemon",
        "kvrouterd.gateway.daemon",
        "ucxx",
    ]
)


def fork_daemon(module, *arguments, **options):
    """In place of `start_child`. CUDA cannot be used after a fork."""
    if module != "kvrouterd" or any("cuda:" in argument for argument in arguments):
        return start_child(module, *arguments, **options)
    return ForkedDaemon(arguments, options["stdout"].name, os.environ)


class ForkedDaemon:
    """What the tests use of `subprocess.Popen`."""

    def __init__(self, arguments, log_path, environment):
        self._process = _context.Process(target=_run, args=(arguments, log_path, dict(environment)))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("kvrouterd", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(arguments, log_path, environment):
    from kvrouterd.cli.main import main

    os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    # The fork server ends, and so ends this process, once only the tests hold its pipe.
    os.close(multiprocessing.forkserver._forkserver._forkserver_alive_fd)
    with open(log_path, "a") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["kvrouterd", *arguments]
    main()

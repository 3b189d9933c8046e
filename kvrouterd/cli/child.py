"""`python -m kvrouterd.cli.child MODULE ...` runs a module that ends when its parent does.

The parent cannot arrange this between fork and exec: running Python there is unsafe once gRPC has threads.
"""

import ctypes
import runpy
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    runpy.run_module(sys.argv.pop(1), run_name="__main__")

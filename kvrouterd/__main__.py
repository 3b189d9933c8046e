"""The program's entry. It imports nothing heavy before a stop can be heard."""

import os
import signal


def main() -> None:
    # PID 1 ignores a signal that has no handler. A daemon installs its own once its libraries are loaded.
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    from kvrouterd.cli.main import main as run_command

    run_command()


if __name__ == "__main__":
    main()

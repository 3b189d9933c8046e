import re
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.systemd.units")

from tests.systemd.units import CONFIG, ROOT, UNITS, run  # noqa: E402


@pytest.fixture(scope="session")
def installed():
    """Follows the manual, whose first command has run outside the guest. Returns what `status` printed."""
    if not Path("/run/host/start.sh").exists():
        pytest.fail("These tests change the machine's units, so they run only through `make test-systemd`.")
    manual = (ROOT / "docs/deployment.md").read_text()
    install, *commands = re.search(r"```sh\n(.*?)```", manual, re.DOTALL)[1].splitlines()
    assert install.startswith("deploy/install.sh /opt/kvrouterd")
    # Emulation fills a pool slowly.
    commands.insert(-2, f"sed -i 's/^host-pool = .*/host-pool = \"256MiB\"/' {CONFIG}")
    return run("bash", "-ec", "\n".join(commands), cwd=ROOT)


@pytest.fixture(autouse=True)
def logs(installed):
    yield
    text = run("journalctl", "--output=short-monotonic", "--cursor-file=/run/cursor", "--unit=kvrouterd-*")
    print(text)
    assert "Traceback" not in text


@pytest.fixture
def running():
    run("systemctl", "start", *UNITS)


@pytest.fixture
def override():
    """Adds a drop-in to a unit for one test, and leaves that unit stopped."""
    paths = {}

    def add(unit, text):
        paths[unit] = path = Path(f"/run/systemd/system/{unit}.service.d/test.conf")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        run("systemctl", "daemon-reload")

    yield add
    run("systemctl", "stop", *paths)
    for path in paths.values():
        path.unlink()
    run("systemctl", "daemon-reload")

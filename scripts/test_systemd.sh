#!/usr/bin/env bash
# usage: test_systemd.sh [PYTEST ARGUMENTS]
# Installs kvrouterd as deploy/install.sh does, and runs tests/systemd in a guest whose first process is systemd.
set -euo pipefail
cd "$(dirname "$0")/.."

[[ $(id -u) = 0 ]] || { echo "These tests need root, to make a mount namespace." >&2 && exit 1; }
[[ -x /lib/systemd/systemd ]] || { apt-get -qq update && apt-get -qq install -y systemd; }
tools=$(realpath -m .tools/systemd)
umask 022
mkdir -p "$tools"/{opt,work}
# The install records its own path. A layer over /opt gives it the units' path, and leaves this machine's /opt alone.
unshare --mount sh -ec '
  mount -t overlay -o "lowerdir=/opt,upperdir=$0/opt,workdir=$0/work" layer /opt
  unset PYTHONPATH PYTHONDONTWRITEBYTECODE
  deploy/install.sh /opt/kvrouterd
  # Compiles the modules here, which takes many times longer under emulation.
  /opt/kvrouterd/bin/python -P -c "import kvrouterd.cli.main, kvrouterd.node.daemon, kvrouterd.gateway.daemon"' "$tools"
# The tests need neither tests/conftest.py nor most plugins, whose imports are slow under emulation.
exec scripts/guest.sh --init scripts/boot_systemd.sh "$tools/opt/kvrouterd" \
  env PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv/bin/python -m pytest -m systemd -v --color=no \
  -p pytest_timeout -p no:cacheprovider --confcutdir=tests/systemd "${@:-tests/systemd}"

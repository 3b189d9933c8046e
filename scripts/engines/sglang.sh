#!/usr/bin/env bash
# usage: sglang.sh [PYTEST ARGUMENTS], such as -k hicache-1.0.1
# Installs SGLang's own wheels, a folder for each version over one environment, and tests the connectors.
set -euo pipefail
cd "$(dirname "$0")/../.."
folder=${XDG_CACHE_HOME:-$HOME/.cache}/kvrouterd-engines/sglang
versions="0.5.23 1.0.1" requirements=scripts/engines/sglang-requirements.txt
recipe=$({ echo "$versions"; cat $requirements; } | sha256sum)

install() {
  "$folder/bin/uv" pip install --quiet --system-certs --python "$folder/bin/python" \
    ${PIP_FIND_LINKS:+--find-links "$PIP_FIND_LINKS"} "$@"
}

if [ "$(cat "$folder/installed" 2>/dev/null)" != "$recipe" ]; then
  echo '#include <openssl/sha.h>' | g++ -fsyntax-only -x c++ - ||
    { echo "SGLang compiles its page hasher at first use: install g++ and OpenSSL's headers." >&2; exit 1; }
  echo "Installing SGLang into $folder, once."
  rm -rf "$folder"
  .venv/bin/python -m venv "$folder"
  "$folder/bin/python" -m pip install --quiet uv
  install --requirements $requirements
  for version in $versions; do
    install --no-deps --target "$folder/versions/$version" "sglang==$version"
  done
  echo "$recipe" >"$folder/installed"
fi

# The tests put the client itself on the path, so that they run the working tree's.
install --requirements client/pyproject.toml
HF_HUB_DISABLE_TELEMETRY=1 .venv/bin/python -c '
from huggingface_hub import snapshot_download
from kvrouterd.cli.main import DEMO_MODEL
snapshot_download(DEMO_MODEL, allow_patterns=["config.json", "generation_config.json", "model.safetensors", "tok*"])'

# torch.distributed listens on every interface, so give the engines only loopback where the system allows it.
isolated=(unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' -)
"${isolated[@]}" true 2>/dev/null || isolated=()
"${isolated[@]}" .venv/bin/python -m pytest -m engines tests/engines/test_sglang*.py "$@"

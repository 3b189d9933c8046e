#!/usr/bin/env bash
# usage: setup.sh [VLLM_VERSION]
# Installs LMCache in an environment of its own, which finds vLLM in the one that the engine tests use.
set -euo pipefail
repository=$(cd "$(dirname "$0")/../.." && pwd)
version=${1:-0.33.0}
engine=${XDG_CACHE_HOME:-$HOME/.cache}/kvrouterd-engines/vllm-$version
folder=${KVROUTERD_PEERS:-$HOME/.cache/kvrouterd-peers}/lmcache-vllm-$version
[[ -e $engine/installed ]] || "$repository/scripts/engines/install_vllm.sh" "$engine" "$version"
[[ -e $folder/.installed ]] && exit

packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
"$engine/venv/bin/python" -m venv --clear "$folder"
# LMCache needs older versions of some of vLLM's packages. They go in this environment, and hide the others.
packages "$engine/venv" >"$(packages "$folder")/vllm.pth"
"$folder/bin/pip" -q install --no-warn-conflicts lmcache==0.5.7.post1
# It carries LMCache's loads from a peer, and needs libibverbs1, libnuma1 and libcurl4 from the system.
"$folder/bin/pip" -q install --no-deps mooncake-transfer-engine-non-cuda==0.3.13.post1
sed "1s|.*|#!$folder/bin/python|" "$engine/venv/bin/vllm" >"$folder/bin/vllm"
chmod +x "$folder/bin/vllm"
touch "$folder/.installed"

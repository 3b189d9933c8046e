#!/usr/bin/env bash
# Installs the routers that compare.py measures, in an environment of their own.
set -euo pipefail
root=${KVROUTERD_PEERS:-$HOME/.cache/kvrouterd-peers}
mkdir -p "$root" && cd "$root"
[[ -e routers/.installed ]] && exit
python3 -m venv routers
routers/bin/pip -q install vllm-router==0.1.17 smg==1.13.0
touch routers/.installed

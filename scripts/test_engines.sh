#!/usr/bin/env bash
# usage: test_engines.sh [vllm|sglang|trtllm] [PYTEST ARGUMENTS]
# Installs the engines into cached environments of their own, and tests the connectors in them.
# trtllm installs nothing and runs only when named: it reads the copy of the engine in TRTLLM_SOURCE.
set -euo pipefail
cd "$(dirname "$0")/.."

case ${1:-all} in
  vllm | sglang | trtllm) exec "scripts/engines/$1.sh" "${@:2}" ;;
  all) scripts/engines/vllm.sh && scripts/engines/sglang.sh ;;
  *) echo "usage: $0 [vllm|sglang|trtllm] [PYTEST ARGUMENTS]" >&2 && exit 2 ;;
esac

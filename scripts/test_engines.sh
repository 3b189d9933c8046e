#!/usr/bin/env bash
# usage: test_engines.sh [vllm|sglang] [PYTEST ARGUMENTS]
# Installs the engines into cached environments of their own, and tests the connectors in them.
set -euo pipefail
cd "$(dirname "$0")/.."

case ${1:-all} in
  vllm | sglang) exec "scripts/engines/$1.sh" "${@:2}" ;;
  all) scripts/engines/vllm.sh && scripts/engines/sglang.sh ;;
  *) echo "usage: $0 [vllm|sglang] [PYTEST ARGUMENTS]" >&2 && exit 2 ;;
esac

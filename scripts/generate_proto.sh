#!/usr/bin/env bash
# usage: generate_proto.sh PYTHON OUT_DIR
# PYTHON must have the pinned grpcio-tools: newer generators emit code that old protobuf rejects.
set -euo pipefail
python=$1 out=$2
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$python" -m grpc_tools.protoc -Iproto --python_out="$scratch" --pyi_out="$scratch" \
  --grpc_python_out="$scratch" proto/kvrouterd/v1/*.proto
rm "$scratch"/kvrouterd/v1/{common,picker}_pb2_grpc.py
# The code ships in the client, which must not import the daemon's package.
sed -i -E "s/^from kvrouterd\.v1 import/from kvrouterd_client._protocol.generated import/;
           s/'kvrouterd\.v1\.([a-z]+_pb2)'/'kvrouterd_client._protocol.generated.\1'/" "$scratch"/kvrouterd/v1/*
mkdir -p "$out"
cp "$scratch"/kvrouterd/v1/* "$out"
echo '"""Generated from proto/ by `make proto`. Do not edit."""' > "$out/__init__.py"

#!/bin/sh
# Writes the generated code under the folder given (default: this one).
# Code from a newer generator refuses older protobuf runtimes, so `make tools` installs the oldest supported.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
out=${1:-$here}
"$here/../.tools/protoc/bin/python" -W ignore -m grpc_tools.protoc --proto_path="$here" \
    --python_out="$out" --pyi_out="$out" --grpc_python_out="$out" "$here"/evictd_proto/v1/*.proto

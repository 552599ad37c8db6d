#!/usr/bin/env bash
# On a connected machine: put into wheels/ (or WHEELS) what an offline GPU node usually lacks.
# Usage: scripts/collect_wheels.sh [MORE REQUIREMENTS]
# The node has PyTorch and transformers. NODE_PYTHON (3.12) and NODE_ARCH (x86_64) describe it.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
wheels=${WHEELS:-$root/wheels}
pip=("${PYTHON:-python3}" -m pip --quiet --disable-pip-version-check)
node=(--only-binary :all: --python-version "${NODE_PYTHON:-3.12}")
for glibc in 2_28 2_17; do
    node+=(--platform "manylinux_${glibc}_${NODE_ARCH:-x86_64}")
done
node+=(--platform "manylinux2014_${NODE_ARCH:-x86_64}")

if compgen -G "$wheels/*.whl" > /dev/null; then
    echo "error: $wheels has wheels already, and two versions of one would clash. Remove them." >&2
    exit 2
fi
collected=$(mktemp -d)
trap 'rm -rf "$collected"' EXIT
# DeepSpeed publishes no wheel. Built without its operators, which we do not use, it runs anywhere.
DS_BUILD_OPS=0 "${pip[@]}" wheel --no-deps --constraint "$root/constraints.txt" \
    --wheel-dir "$collected" deepspeed
"${pip[@]}" download "${node[@]}" --constraint "$root/constraints.txt" --dest "$collected" \
    einops hjson msgpack py-cpuinfo pydantic xopen "$@"
mkdir -p "$wheels"
mv "$collected"/*.whl "$wheels"
echo "$(du -shc "$wheels"/*.whl | tail -1 | cut -f1) of wheels are in $wheels. Copy them to the node."

#!/usr/bin/env bash
# Make .venv and install the project in it. Usage: scripts/install.sh [EXTRAS], such as dev or mpi,plot.
# PYTHON names the interpreter (default: python3).
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
target=".${1:+[$1]}"
python=${PYTHON:-python3}

if [[ ! -x .venv/bin/python ]]; then
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "error: megatron_lite needs Python 3.11 or newer. Set PYTHON to one." >&2
        exit 2
    fi
    "$python" -m venv .venv
fi

stamp="$target $(cat pyproject.toml constraints.txt | cksum)"
if ! grep -qxFs "$stamp" .venv/installed.txt; then
    echo "Installing $target into .venv, which takes a few minutes the first time."
    .venv/bin/python -m pip install --quiet --constraint constraints.txt --editable "$target"
    echo "$stamp" >> .venv/installed.txt
fi

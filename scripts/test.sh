#!/usr/bin/env bash
# Install what the tests and benchmarks need, then lint, type-check and test.
#   scripts/test.sh [PYTEST ARGUMENTS]        the default run
#   scripts/test.sh slow [PYTEST ARGUMENTS]   the tests that it leaves out
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/install.sh dev
export PATH="$PWD/.venv/bin:$PATH"

if [[ ${1:-} == slow ]]; then
    exec pytest -m slow "${@:2}"
fi
ruff check .
ruff format --check .
mypy
# A file's tests share their training runs, so each file stays on one worker.
pytest --numprocesses 2 --dist loadfile "$@"

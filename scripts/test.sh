#!/usr/bin/env bash
# Install what the tests and benchmarks need, then lint, type-check and test.
#   scripts/test.sh [PYTEST ARGUMENTS]          the default run
#   scripts/test.sh slow [PYTEST ARGUMENTS]     the tests that it leaves out
#   scripts/test.sh oldest [PYTEST ARGUMENTS]   the default tests, with every package at its floor
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# A file's tests share their training runs, so each file stays on one worker.
workers=(--numprocesses 2 --dist loadfile --no-loadscope-reorder)

if [[ ${1:-} == oldest ]]; then
    [[ -x .venv-oldest/bin/python ]] || "${PYTHON:-python3}" -m venv .venv-oldest
    export PATH="$PWD/.venv-oldest/bin:$PATH"
    python scripts/requirements.py oldest > .venv-oldest/floors.txt
    python -m pip install --quiet --constraint .venv-oldest/floors.txt --editable ".[test]"
    python -m pip install --quiet --no-deps --constraint constraints.txt trl # for its chat templates
    exec python -m pytest "${workers[@]}" "${@:2}"
fi

if [[ ${1:-} == slow ]]; then
    scripts/install.sh slow
    PATH="$PWD/.venv/bin:$PATH" exec pytest -m slow "${@:2}"
fi

scripts/install.sh dev
export PATH="$PWD/.venv/bin:$PATH"
ruff check .
ruff format --check .
mypy
lint-imports
pytest "${workers[@]}" "$@"

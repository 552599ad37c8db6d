#!/usr/bin/env bash
# Measure and test megatron_lite on this machine's GPUs, with no network. --help lists the flags.
# It uses the Python on PATH, or PYTHON, and never changes that environment. What that lacks comes
# from wheels/ (or WHEELS), which scripts/collect_wheels.sh fills; without wheels, from .venv.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-python3}
wheels=${WHEELS:-$root/wheels}
is_complete() { missing=$("$python" "$root/scripts/requirements.py" missing); }

if ! is_complete; then
    if compgen -G "$wheels/*.whl" > /dev/null; then
        site=$(mktemp -d)
        trap 'rm -rf "$site"' EXIT
        echo "$python lacks ${missing//$'\n'/, }. Taking the wheels in $wheels."
        "$python" -m pip install --quiet --no-index --no-deps --no-compile \
            --disable-pip-version-check --root-user-action ignore --target "$site" "$wheels"/*.whl
        export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}
    elif "$root/scripts/install.sh" dev; then
        python=$root/.venv/bin/python
    fi
    if ! is_complete; then
        echo "error: $python lacks ${missing//$'\n'/, }. On a connected machine, run" \
            "scripts/collect_wheels.sh with those names, and copy wheels/ here." >&2
        exit 2
    fi
fi
PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} "$python" "$root/benchmarks/gpu_check.py" "$@"

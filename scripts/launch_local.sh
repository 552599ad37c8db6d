#!/usr/bin/env bash
# Train on this host, one rank for each device. docs/launching.md lists the variables.
#
#   MODEL=model.yaml SAVE=run TP=2 scripts/launch_local.sh --data-file-list list.txt
set -euo pipefail

CHECKOUT=${CHECKOUT:-$(cd "$(dirname "$0")/.." && pwd)}
# shellcheck source=scripts/launch_common.sh
source "$CHECKOUT/scripts/launch_common.sh"

# torchrun gives its ranks 30 s after a signal and then reports a failure, so go past it.
ask_ranks_to_stop() {
    local ranks
    read -ra ranks <<<"$(pgrep -d ' ' -P "$launcher")"
    if ((${#ranks[@]})); then kill -USR1 "${ranks[@]}"; else kill "$launcher"; fi
}

seconds_left=$(seconds_in "${TIME_LIMIT:-}")
[[ -z ${TIME_LIMIT:-} || -n $seconds_left ]] ||
    fail "TIME_LIMIT must be [days-][hours:]minutes:seconds, not '$TIME_LIMIT'."
build_flags "$seconds_left" "$@"
choose_ranks_per_host ""

# Left to itself, torchrun would give each rank one thread; the ranks divide the cores better.
rank=("$PYTHON")
[[ -n ${OMP_NUM_THREADS:-} ]] || rank=(env -u OMP_NUM_THREADS "$PYTHON")
OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} train "$PYTHON" -m torch.distributed.run \
    --nproc-per-node "$RANKS_PER_HOST" --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \
    --local-addr 127.0.0.1 --no-python -- "${rank[@]}"
if needs_more_time; then
    echo "The run is saved in $SAVE and not finished. Run the same command to go on." >&2
fi

#!/usr/bin/env bash
# Train on this host, one rank for each device. docs/launching.md lists the variables.
#
#   MODEL=model.yaml SAVE=run TP=2 scripts/launch_local.sh --data-file-list list.txt
set -euo pipefail

CHECKOUT=${CHECKOUT:-$(cd "$(dirname "$0")/.." && pwd)}
# shellcheck source=scripts/launch_common.sh
source "$CHECKOUT/scripts/launch_common.sh"

end_ranks() {
    kill -USR2 "$launcher"
}

seconds_left=$(seconds_in "${TIME_LIMIT:-}")
[[ -z ${TIME_LIMIT:-} || -n $seconds_left ]] ||
    fail "TIME_LIMIT must be [days-][hours:]minutes:seconds, not '$TIME_LIMIT'."
build_flags "$seconds_left" "$@"
choose_ranks_per_host ""

train "$PYTHON" "$CHECKOUT/scripts/start_ranks.py" "$RANKS_PER_HOST" "$PYTHON"
if needs_more_time; then
    echo "The run is saved in $SAVE and not finished. Run the same command to go on." >&2
fi

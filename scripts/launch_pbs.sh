#!/usr/bin/env bash
# Train in a PBS job, and submit the next until the run is finished. See docs/launching.md.
#
#   MODEL=model.yaml SAVE=run TP=2 qsub -V -l select=4 -l walltime=12:00:00 \
#       -- "$PWD/scripts/launch_pbs.sh" --data-file-list list.txt
set -euo pipefail

: "${PBS_JOBID:?Submit this script with qsub.}"
cd "$PBS_O_WORKDIR"
# Without qsub's "--", PBS runs a copy of this script.
for script in "$0" scripts/.; do
    if [[ -z ${CHECKOUT:-} && -f $(dirname "$script")/launch_common.sh ]]; then
        CHECKOUT=$(cd "$(dirname "$script")/.." && pwd)
    fi
done
# shellcheck source=scripts/launch_common.sh
source "${CHECKOUT:?Set CHECKOUT to the megatron_lite folder.}/scripts/launch_common.sh"

job=$(qstat -f "$PBS_JOBID")
job=${job//$'\n\t'/} # qstat folds long values.
attribute() {
    sed -n "s/^ *$1 = //p" <<<"$job"
}

choose_ranks_per_host "${NGPU_PER_HOST:-}"
limit=$(seconds_in "$(attribute Resource_List.walltime)")
used=$(seconds_in "$(attribute resources_used.walltime)")
build_flags "${limit:+$((limit - ${used:-0}))}" "$@"

# The node file may name a host once for each of its cores.
read -ra hosts <<<"$(awk '!seen[$1]++ { printf "%s ", $1 }' "$PBS_NODEFILE")"
if [[ $(mpiexec --version 2>&1) =~ Open\ MPI|OpenRTE ]]; then
    placement=(--host "$(IFS=, && echo "${hosts[*]/%/:$RANKS_PER_HOST}")" --bind-to none)
else
    placement=(--hosts "$(IFS=, && echo "${hosts[*]}")" --ppn "$RANKS_PER_HOST")
fi
read -ra launcher_flags <<<"${LAUNCHER_FLAGS:-}"
train mpiexec -n $((${#hosts[@]} * RANKS_PER_HOST)) "${placement[@]}" \
    ${launcher_flags[@]+"${launcher_flags[@]}"} "$PYTHON"

# Only operators may rerun a PBS job, so the next one is a new job that asks for the same.
if needs_more_time; then
    request=(-V)
    # PBS takes no dependency on a member of an array. The ranks have ended, so none is needed.
    [[ $PBS_JOBID == *\[* ]] || request+=(-W "depend=afterany:$PBS_JOBID")
    # The queue that was asked for: one that a routing queue feeds refuses direct submissions.
    queue=${PBS_O_QUEUE:-$(attribute queue)}
    [[ -z $queue ]] || request+=(-q "$queue")
    for pair in N:Job_Name A:Account_Name P:project j:Join_Path; do
        value=$(attribute "${pair#*:}")
        [[ -z $value ]] || request+=("-${pair%%:*}" "$value")
    done
    for resource in select place walltime filesystems; do
        value=$(attribute "Resource_List.$resource")
        [[ -z $value ]] || request+=(-l "$resource=$value")
    done
    read -ra qsub_flags <<<"${QSUB_FLAGS:-}"
    echo "The run is saved in $SAVE and not finished: submitting the next job." >&2
    qsub "${request[@]}" ${qsub_flags[@]+"${qsub_flags[@]}"} -- "$CHECKOUT/scripts/launch_pbs.sh" "$@"
fi

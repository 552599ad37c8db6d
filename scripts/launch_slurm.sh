#!/usr/bin/env bash
# Train in a Slurm job, and requeue it until the run is finished. See docs/launching.md.
#
#   MODEL=model.yaml SAVE=run TP=2 sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 \
#       --cpus-per-task 8 --time 12:00:00 scripts/launch_slurm.sh --data-file-list list.txt
#
#SBATCH --job-name=megatron-lite
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

: "${SLURM_JOB_ID:?Submit this script with sbatch.}"
# The SLURM_JOB_ID of one task of a job array is also the id of the whole array.
job_id=$SLURM_JOB_ID
[[ -z ${SLURM_ARRAY_TASK_ID:-} ]] || job_id=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
job=$(scontrol show job "$job_id")

# Slurm runs a copy of this script, but remembers where the original is.
for script in "$0" "$(sed -n 's/^ *Command=\(.*launch_slurm\.sh\).*/\1/p' <<<"$job")" scripts/.; do
    if [[ -z ${CHECKOUT:-} && -f $(dirname "$script")/launch_common.sh ]]; then
        CHECKOUT=$(cd "$(dirname "$script")/.." && pwd)
    fi
done
# shellcheck source=scripts/launch_common.sh
source "${CHECKOUT:?Set CHECKOUT to the megatron_lite folder.}/scripts/launch_common.sh"

choose_ranks_per_host "${SLURM_NTASKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-}}"
time_left=$(squeue --noheader --jobs "$job_id" --format %L)
build_flags "$(seconds_in "${time_left%%$'\n'*}")" "$@"

# What the job asked for each task, or else a rank's share of the smallest node: "72(x2),36".
cpus_per_rank() {
    local cpus=${SLURM_CPUS_PER_TASK:-} nodes node share
    IFS=, read -ra nodes <<<"${SLURM_JOB_CPUS_PER_NODE:-}"
    # The nodes' counts include hardware threads that such a job may not use.
    [[ -z ${SLURM_THREADS_PER_CORE:-}${SLURM_HINT:-} ]] || nodes=()
    for node in ${nodes[@]+"${nodes[@]}"}; do
        share=${node%%[!0-9]*}
        share=$((share / RANKS_PER_HOST))
        if [[ -z $cpus ]] || ((share < cpus)); then cpus=$share; fi
    done
    echo "${cpus:-0}"
}

# Left to itself, srun gives a rank and its data loader one core. --cpus-per-gpu excludes this flag.
cpus=$(cpus_per_rank)
[[ $cpus == 0 || -n ${SLURM_CPUS_PER_GPU:-} ]] || LAUNCHER_FLAGS="--cpus-per-task=$cpus ${LAUNCHER_FLAGS:-}"
read -ra launcher_flags <<<"${LAUNCHER_FLAGS:-}"
train srun --nodes "$SLURM_JOB_NUM_NODES" --ntasks $((SLURM_JOB_NUM_NODES * RANKS_PER_HOST)) \
    --ntasks-per-node "$RANKS_PER_HOST" --kill-on-bad-exit=1 \
    ${launcher_flags[@]+"${launcher_flags[@]}"} "$PYTHON"

if needs_more_time; then
    echo "The run is saved in $SAVE and not finished: requeueing job $job_id." >&2
    scontrol requeue "$job_id"
fi

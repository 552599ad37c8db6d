#!/usr/bin/env bash
# Train in a Slurm job, and requeue it until the run is finished. See docs/launching.md.
#
#   MODEL=model.yaml SAVE=run TP=2 sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 \
#       --time 12:00:00 scripts/launch_slurm.sh --data-file-list list.txt
#
#SBATCH --job-name=megatron-lite
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

: "${SLURM_JOB_ID:?Submit this script with sbatch.}"
job=$(scontrol show job "$SLURM_JOB_ID")

# Slurm runs a copy of this script, but remembers where the original is.
for script in "$0" "$(sed -n 's/^ *Command=\(.*launch_slurm\.sh\).*/\1/p' <<<"$job")" scripts/.; do
    if [[ -z ${CHECKOUT:-} && -f $(dirname "$script")/launch_common.sh ]]; then
        CHECKOUT=$(cd "$(dirname "$script")/.." && pwd)
    fi
done
# shellcheck source=scripts/launch_common.sh
source "${CHECKOUT:?Set CHECKOUT to the megatron_lite folder.}/scripts/launch_common.sh"

choose_ranks_per_host "${SLURM_NTASKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-}}"
time_left=$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %L)
build_flags "$(seconds_in "${time_left%%$'\n'*}")" "$@"

# Since Slurm 22.05, srun does not take this from the job.
[[ -z ${SLURM_CPUS_PER_TASK:-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
read -ra launcher_flags <<<"${LAUNCHER_FLAGS:-}"
train srun --nodes "$SLURM_JOB_NUM_NODES" --ntasks $((SLURM_JOB_NUM_NODES * RANKS_PER_HOST)) \
    --ntasks-per-node "$RANKS_PER_HOST" --kill-on-bad-exit=1 \
    ${launcher_flags[@]+"${launcher_flags[@]}"} "$PYTHON"

if needs_more_time; then
    echo "The run is saved in $SAVE and not finished: requeueing job $SLURM_JOB_ID." >&2
    scontrol requeue "$SLURM_JOB_ID"
fi

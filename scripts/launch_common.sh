# shellcheck shell=bash
# What the launch scripts share. They set CHECKOUT and source this; docs/launching.md is the manual.

fail() {
    echo "error: $*" >&2
    exit 2
}

require_count() { # NAME
    [[ ${!1} =~ ^[1-9][0-9]*$ ]] || fail "$1 must be a whole number above 0, not '${!1}'."
}

if [[ -x $CHECKOUT/.venv/bin/python ]]; then
    PYTHON=${PYTHON:-$CHECKOUT/.venv/bin/python}
    # Last, so that a cluster's own mpiexec wins over the one from the mpich package.
    PATH=$PATH:$CHECKOUT/.venv/bin
fi
PYTHON=${PYTHON:-python3}
PROGRAM=${PROGRAM:-$CHECKOUT/pretrain.py}
[[ -f $PROGRAM ]] || fail "PROGRAM must be a Python script, and '$PROGRAM' does not exist."

choose_ranks_per_host() { # [what the scheduler says]
    RANKS_PER_HOST=${RANKS_PER_HOST:-${1:-}}
    if [[ -z $RANKS_PER_HOST ]]; then
        RANKS_PER_HOST=$("$PYTHON" -c 'import torch; print(torch.accelerator.device_count() or 1)')
    fi
    require_count RANKS_PER_HOST
}

# Seconds in [days-][hours:]minutes:seconds. Nothing for any other text, such as UNLIMITED.
seconds_in() {
    [[ $1 =~ ^(([0-9]+)-)?(([0-9]+):)?([0-9]+):([0-9]+)$ ]] || return 0
    local part=("${BASH_REMATCH[@]}")
    echo $(((10#${part[2]:-0} * 24 + 10#${part[4]:-0}) * 3600 + 10#${part[5]} * 60 + 10#${part[6]}))
}

# Sets train_flags from the variables, the time left and the further flags, which come last to win.
build_flags() { # SECONDS_LEFT_OR_EMPTY FLAG...
    local seconds_left=$1 word previous=
    shift
    train_flags=()
    case ${MODEL:-} in
    "") ;;
    *.yaml | *.yml) train_flags+=(--config "$MODEL") ;;
    *) train_flags+=(--preset "$MODEL") ;;
    esac
    [[ -z ${TP:-} ]] || train_flags+=(--tensor-model-parallel-size "$TP")
    [[ -z ${PP:-} ]] || train_flags+=(--pipeline-model-parallel-size "$PP")
    [[ -z ${ZERO_STAGE:-} ]] || train_flags+=(--zero-stage "$ZERO_STAGE")
    [[ -z ${MICRO_BATCH:-} ]] || train_flags+=(--micro-batch-size "$MICRO_BATCH")
    [[ -z ${GLOBAL_BATCH:-} ]] || train_flags+=(--global-batch-size "$GLOBAL_BATCH")

    for word in "$@"; do
        [[ $previous != --save ]] || SAVE=$word
        [[ $word != --save=* ]] || SAVE=${word#--save=}
        previous=$word
    done
    [[ -n ${SAVE:-} ]] || fail "Set SAVE to the run's folder, so that it can stop and go on."
    train_flags+=(--save "$SAVE")

    deadline=
    if [[ -n $seconds_left ]]; then
        MARGIN_SECONDS=${MARGIN_SECONDS:-300}
        require_count MARGIN_SECONDS
        local seconds=$((seconds_left - MARGIN_SECONDS))
        ((seconds > 0)) || fail "The time left, $seconds_left s, is within the $MARGIN_SECONDS s" \
            "kept for the last step and save. Ask for more time, or lower MARGIN_SECONDS."
        deadline=$((SECONDS + seconds))
        # Rounded up, so that a run which stopped for the time has always passed the deadline.
        train_flags+=(--exit-duration-in-mins "$((seconds / 60)).$(printf %02d $((seconds % 60 * 5 / 3 + 1)))")
    fi
    train_flags+=("$@")
}

# srun and mpiexec hand SIGUSR1 on to the ranks, whereas SIGTERM makes them kill the ranks unsaved.
ask_ranks_to_stop() {
    kill -USR1 "$launcher"
}

end_ranks() {
    kill -TERM "$launcher"
}

on_signal() {
    local earlier=$stopped_by
    stopped_by=$1 interrupted=yes
    if [[ $1 == INT && $earlier == INT ]]; then
        end_ranks 2>/dev/null || true
        wait "$launcher" || true
        exit 130
    fi
    ask_ranks_to_stop 2>/dev/null || true
    [[ $1 != INT ]] || echo "Stopping after this step. Press Ctrl-C again to leave unsaved." >&2 || true
}

# Runs PROGRAM under a launcher, and ends the script if it fails.
train() { # LAUNCHER WORD...
    local status
    stopped_by=
    "$@" "$PROGRAM" "${train_flags[@]}" &
    launcher=$!
    trap 'on_signal USR1' USR1
    trap 'on_signal TERM' TERM
    trap 'on_signal INT' INT
    trap 'on_signal HUP' HUP
    trap '' PIPE # Ctrl-C also ends a `tee` that reads our output.
    interrupted=yes
    while [[ $interrupted ]]; do # A signal cuts `wait` short.
        interrupted='' status=0
        wait "$launcher" || status=$?
    done
    trap - USR1 TERM INT HUP PIPE
    ((status == 0)) || exit "$status"
}

# Whether the run is unfinished for lack of time. A cancelled job, --exit-interval, a kill switch
# and --dry-run leave it unfinished too, and to requeue those would never end.
needs_more_time() {
    [[ ! -e $SAVE/finished ]] || return 1
    [[ $stopped_by == USR1 ]] || [[ -z $stopped_by && -n $deadline && $SECONDS -ge $deadline ]]
}

#!/usr/bin/env bash
# Run the benchmarks of docs/performance.md one after another, on a machine that is otherwise idle.
# Usage: scripts/benchmarks.sh DATA OUTPUT [NAME ...]
# DATA holds the files in `inputs` below. Each result is written to OUTPUT/NAME.txt, and a result
# that is there already is kept, so the same command continues after an interruption.
set -euo pipefail
fail() { echo "error: $*" >&2; exit 2; }

declare -A inputs=(
    [TEXT]=tinyshakespeare.txt [CHATS]=gsm8k-train.jsonl
    [LIST]=lists/dolma-v1.7.txt [TOKENIZER]=llama2-tokenizer.model
)
declare -A commands
names=()
while read -r name command; do
    names+=("$name")
    commands[$name]=$command
done << 'END'
trainer           benchmarks/trainer.py
trainer-4096      benchmarks/trainer.py --seq-length 4096 --micro-batch-size 1 --documents joined apart --release= --steps 2
step-profile      benchmarks/step_profile.py
scaling           benchmarks/scaling.py --steps 3
pipeline-idle     benchmarks/pipeline_idle.py
moe-trainer       benchmarks/moe.py trainer
moe-dense         benchmarks/moe.py dense
moe-scaling       benchmarks/moe.py scaling
hybrid            benchmarks/hybrid.py
checkpoints       benchmarks/checkpoints.py
optimizers        benchmarks/optimizers.py TEXT --plot OUTPUT/optimizers.png
finetune          benchmarks/finetune.py CHATS
preprocess        benchmarks/preprocess.py --tokenizer-model TOKENIZER
shuffle           benchmarks/preprocess.py --tokenizer-model TOKENIZER --shuffle-deduplicate
blend             benchmarks/blend.py LIST
exclusion         benchmarks/exclusion.py
seen              benchmarks/seen.py LIST --tokenizer-model TOKENIZER
startup           benchmarks/startup.py
copies            benchmarks/copies.py
fp8-loss          benchmarks/fp8_loss.py TEXT
traffic           benchmarks/traffic.py --size tiny
muon-step         benchmarks/muon_step.py --steps 1
activation-memory benchmarks/activation_memory.py
moe-balance       benchmarks/moe.py balance
long-context      benchmarks/long_context.py
layout-memory     benchmarks/layout_memory.py
planner-memory    benchmarks/planner_memory.py
planner-second    benchmarks/planner_memory.py --layers 6 --width 1024 --vocab-size 8000 --seq-length 256
soak-data         benchmarks/soak.py --kills 200 --layout data
soak-four-ranks   benchmarks/soak.py --kills 30 --layout expert-context-pipeline
mup               benchmarks/mup.py TEXT
convert           benchmarks/convert_memory.py
convert-experts   benchmarks/convert_memory.py --num-layers 1 --hidden-size 2048 --num-experts 256
END

usage="usage: scripts/benchmarks.sh DATA OUTPUT [NAME ...]"
[[ ${1:-} != -h && ${1:-} != --help ]] || { printf '%s\nnames: %s\n' "$usage" "${names[*]}"; exit; }
(($# >= 2)) || fail "$usage"
data=$(realpath -m -- "$1") output=$(realpath -m -- "$2")
[[ ! -e $output || -d $output ]] || fail "$output is a file. Name a folder for the results."
shift 2
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[[ ! -d .venv ]] || export PATH="$PWD/.venv/bin:$PATH"
(($#)) || set -- "${names[@]}"

# Sets `words` to a benchmark's command, with the paths of its files.
expand() {
    local word
    words=()
    for word in ${commands[$1]}; do
        if [[ -n ${inputs[$word]:-} ]]; then
            word=$data/${inputs[$word]}
            [[ -f $word ]] || fail "$1 needs $word. Put it there, or name other benchmarks."
        elif [[ $word == OUTPUT/* ]]; then
            word=$output/${word#OUTPUT/}
        fi
        words+=("$word")
    done
}

for name; do # A mistake is reported now, and not hours later.
    [[ -n $name && -n ${commands[$name]:-} ]] || fail "no benchmark is named '$name'. Choose from: ${names[*]}"
    expand "$name"
done
mkdir -p "$output"
failed=()
for name; do
    [[ ! -f $output/$name.txt ]] || { echo "$name: kept"; continue; }
    expand "$name"
    SECONDS=0
    if python "${words[@]}" > "$output/$name.partial" 2> "$output/$name.log"; then
        mv "$output/$name.partial" "$output/$name.txt"
        echo "$name: $SECONDS s"
    else
        failed+=("$name")
        echo "$name: failed, see $output/$name.log"
    fi
done
((${#failed[@]} == 0)) || { echo "error: these failed: ${failed[*]}" >&2; exit 1; }

#!/usr/bin/env bash
# From raw text to a Hugging Face model that writes. Usage: scripts/quickstart.sh [TRAIN FLAGS]
# Everything goes to runs/quickstart, or to QUICKSTART_DIR. Running it again goes on from there.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/install.sh
root=$PWD
export PATH="$root/.venv/bin:$PATH"
folder=${QUICKSTART_DIR:-runs/quickstart}
mkdir -p "$folder"
cd "$folder"
step() { printf '\n== %s\n' "$1"; }

step "Text and a tokenizer"
python "$root/scripts/quickstart_data.py" .
[[ -f tokenizer.model ]] || megatron-lite train-tokenizer --input code.jsonl prose.jsonl --vocab-size 2048
tokenizer=(--tokenizer-type Llama2Tokenizer --tokenizer-model tokenizer.model)

step "Preprocess"
for corpus in code prose; do
    [[ -f ${corpus}_text_document.idx ]] || python "$root/tools/preprocess_data.py" \
        --input $corpus.jsonl --output-prefix $corpus "${tokenizer[@]}" --append-eod --workers 2
done
printf '%s\n' "0.6 code_text_document code" "0.4 prose_text_document prose" > list.txt

step "Train"
port=$(python -c 'from megatron_lite.runtime.launch import free_port; print(free_port())')
deepspeed --num_gpus 1 --master_port "$port" "$root/pretrain.py" \
    --data-file-list list.txt --split 95,5,0 "${tokenizer[@]}" \
    --num-layers 4 --hidden-size 128 --num-attention-heads 4 --num-key-value-heads 2 \
    --swiglu --normalization rmsnorm --use-rotary-position-embeddings --disable-bias-linear \
    --hidden-dropout 0 --attention-dropout 0 --seq-length 128 --micro-batch-size 16 \
    --optimizer muon --lr 5e-3 --lr-warmup-iters 20 --adam-beta2 0.95 --train-iters 400 \
    --log-interval 20 --eval-interval 200 --eval-iters 5 --save run --load run "$@"

step "Convert"
python "$root/tools/convert_checkpoint.py" --input run --output run-hf --to hf --overwrite

step "A sample"
megatron-lite generate --model run --prompt "The value of" --temperature 0.7 --max-new-tokens 80
printf '\nThe run is in %s/run, and the Hugging Face model in %s/run-hf.\n' "$folder" "$folder"

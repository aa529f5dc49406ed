#!/usr/bin/env bash
# SmolLM2 learns the form of a call by SFT, and then by RL that a call pays. See docs/tools.md.
# Usage: run.sh [OUT_FOLDER]. Run it again to carry on after a stop.
set -euo pipefail
here=$(dirname "$0")
out=${1:-runs/tools}

python "$here/make_data.py" "$out/data"

rlx train sft --model HuggingFaceTB/SmolLM2-135M-Instruct --data "$out/data/chats.jsonl" \
    --eval-data "$out/data/chats-held-out.jsonl" --prompts-per-step 4 --lr 2e-4 --lr-schedule linear \
    --out "$out/sft" --resume

rl=(grpo --model "$out/sft" --tools "$here/arithmetic.py:multiply" --data "$out/data/train.jsonl"
    --eval-data "$out/data/held-out.jsonl" --max-new-tokens 96 --max-tool-calling-iterations 1
    --prompts-per-step 2 --kl-coef 0 --lr 1e-5 --steps 8 --eval-samples 1)
rlx train "${rl[@]}" --dry-run
rlx train "${rl[@]}" --out "$out/grpo" --resume

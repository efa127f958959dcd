#!/usr/bin/env bash
# Shows that a killed run, and one whose newest checkpoint is damaged, end with the weights of an
# unbroken run. Run it as ./dev demo.
set -euo pipefail

steps=200
scratch=build/demo
run=$scratch/interrupted
train=(train_lm --data "$scratch/text" --steps "$steps")

heading() { printf '\n== %s\n' "$1"; }
fail() { echo "demo: FAILED: $1" >&2 && exit 1; }

# Trains in the folder $1 up to the last step, sets $first_step and $weights, and notes them as $2.
finish() {
  "${train[@]}" --dir "$1" | tee "$scratch/log"
  first_step=$(sed -n 's/^starting after step //p' "$scratch/log")
  weights=$(sed -n "s/^step $steps weights //p" "$scratch/log")
  [[ -n $weights ]] || fail "the run in $1 did not reach step $steps"
  printf '%-12s  from step %3d  %s\n' "$2" "$first_step" "$weights" >>"$scratch/summary"
}

resume_and_compare() {
  finish "$run" "$1"
  ((first_step > 0 && first_step < steps)) || fail "it started after step $first_step, not in mid-run"
  [[ $weights == "$expected" ]] || fail "the weights are $weights, not $expected"
}

rm -rf "$scratch"
mkdir -p "$scratch"
cat README.md docs/{start,tasks}/*.md >"$scratch/text"

heading "An unbroken run of $steps steps, on stepkeep's own docs"
finish "$scratch/unbroken" unbroken
expected=$weights

heading "The same run, killed with SIGKILL"
"${train[@]}" --dir "$run" &
pid=$!
trap 'kill -KILL "$pid" 2>/dev/null' EXIT
until [[ -d $run/step-00000075 ]] || ! kill -0 "$pid" 2>/dev/null; do sleep 0.02; done
status=0
{ kill -KILL "$pid" && wait "$pid"; } 2>/dev/null || status=$?
trap - EXIT
((status == 128 + 9)) || fail "the run ended before the kill"
echo "killed"

heading "The same command again"
resume_and_compare "after a kill"

heading "The same command again, after damage to the newest checkpoint"
checkpoints=("$run"/step-*)
damaged=${checkpoints[-1]}/model.safetensors
printf 'bit rot' | dd of="$damaged" bs=1 seek=100000 conv=notrunc status=none
echo "overwrote 7 bytes of $damaged"
resume_and_compare "after damage"

heading "The weights at step $steps are equal"
cat "$scratch/summary"

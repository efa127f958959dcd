#!/usr/bin/env bash
# Fuzzes each parser for $1 seconds, starting from real files. Run it as ./dev fuzz.
set -euo pipefail

seconds=${1:-60}
run=tests/format/version-1
checkpoint=$run/step-00000003

# Fuzzes the parser $1 from the seed on standard input. Corpus and findings stay in build/fuzz/.
fuzz() {
  local corpus=build/fuzz/corpus/$1
  mkdir -p "$corpus"
  cat >"$corpus/seed"
  if ! build/fuzz/bin/fuzzer "--parser=$1" "-max_total_time=$seconds" -timeout=10 \
    "-artifact_prefix=build/fuzz/$1-" "$corpus" 2>"$corpus.log"; then
    tail -n 60 "$corpus.log" >&2
    return 1
  fi
  echo "$1: $(tail -n 1 "$corpus.log")"
}

fuzz json <$checkpoint/manifest.json
fuzz safetensors <$checkpoint/optimizer.safetensors
fuzz index <$checkpoint/model.safetensors.index.json
fuzz checksums <$checkpoint/XXH128SUMS
fuzz manifest <$checkpoint/manifest.json
fuzz pointer <$run/current.json
fuzz journal <$run/.stepkeep-journal.json
fuzz journal_content <<'END'
{"forks": [{"generation": 1, "from_generation": 0, "from_step": 5, "runs": ["a"]}], "late_metrics": {"a": {"loss": 0.5}}}
END

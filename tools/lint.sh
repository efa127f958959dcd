#!/usr/bin/env bash
# Lints the files given, or all. Run it as ./dev lint.
set -euo pipefail

mapfile -t files < <(git ls-files --cached --others --exclude-standard -- "$@")

# Runs the command in the other arguments on the files whose names match the regular expression $1.
on_files() {
  local file pattern=$1 chosen=()
  shift
  for file in "${files[@]}"; do
    if [[ $file =~ $pattern && -f $file ]]; then chosen+=("$file"); fi
  done
  ((${#chosen[@]} == 0)) || "$@" "${chosen[@]}"
}

tidy() {
  # Clang cannot read GCC's precompiled headers, so it gets the build's commands without them.
  mkdir -p build/lint
  sed -E 's/ -Winvalid-pch//; s/ -include [^ ]*cmake_pch\.hxx//' build/compile_commands.json \
    >build/lint/compile_commands.json
  printf '%s\0' "$@" | xargs -0 -n 1 -P "$(nproc)" clang-tidy-22 --quiet -p build/lint
}

on_files '\.(c|h|cpp|hpp)$' clang-format-22 --dry-run --Werror
on_files '(\.sh|^dev|^\.ci/run)$' shellcheck --external-sources
on_files '\.py$' ruff check --quiet
on_files '\.py$' ruff format --quiet --diff
on_files '^(adapters|samples|tools)/.*\.py$' mypy --strict
on_files '\.(c|cpp)$' tidy
echo "lint: clean"

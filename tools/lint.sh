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

python -B tools/check_layers.py
python -B tools/check_private_names.py
on_files '\.(c|h|cpp|hpp)$' clang-format-22 --dry-run --Werror
on_files '(\.sh|^dev|^\.ci/run)$' shellcheck --external-sources
on_files '\.pyi?$' ruff check --quiet
on_files '\.pyi?$' ruff format --quiet --diff
on_files '^(adapters|samples|tools)/.*\.pyi?$' mypy
on_files '\.(c|cpp)$' python -B tools/clang_tidy.py build/lint
echo "lint: clean"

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
  rm -rf build/lint/tidy && mkdir build/lint/tidy
  python -B tools/lint_database.py build/lint/tidy "$@"
  # Files that this build leaves out, such as the CUDA part without a toolkit, cannot be checked.
  local file built=()
  for file; do
    if grep -qF "/$file\"" build/lint/tidy/compile_commands.json; then
      built+=("$file")
    else
      echo "lint: clang-tidy passes over $file, which is not in this build"
    fi
  done
  printf '%s\0' "${built[@]}" | xargs -0 -r -n 1 -P "$(nproc)" clang-tidy-22 --quiet -p build/lint/tidy
}

python -B tools/check_layers.py
python -B tools/check_private_names.py
on_files '\.(c|h|cpp|hpp)$' clang-format-22 --dry-run --Werror
on_files '(\.sh|^dev|^\.ci/run)$' shellcheck --external-sources
on_files '\.pyi?$' ruff check --quiet
on_files '\.pyi?$' ruff format --quiet --diff
on_files '^(adapters|samples|tools)/.*\.pyi?$' mypy
on_files '\.(c|cpp)$' tidy
echo "lint: clean"

#!/usr/bin/env bash
# Builds the manual's site into build/site. Run it as ./dev docs.
set -euo pipefail

# The reference is kept in git, so that it can be read without the site.
reference=docs/reference/python.md
current=$(python -B tools/python_reference.py)
if [[ $current != "$(<"$reference")" ]]; then
  printf '%s\n' "$current" >"$reference"
  echo "docs: $reference was older than the docstrings. It is now rewritten: commit it." >&2
  exit 1
fi

rm -rf build/manual && mkdir -p build/manual
cp --recursive --parents ./*.md docs plugin samples adapters/*/include tests/manual/blocks.py build/manual
mkdocs build

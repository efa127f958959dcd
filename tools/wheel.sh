#!/usr/bin/env bash
# Builds a self-contained wheel into dist/, from this checkout or from the git URL $1.
# Run it as ./dev wheel.
set -euo pipefail

platform=auto
if [[ ! -d .dev/venv ]]; then
  # The wheel runs on any glibc since the one it is compiled against. PyTorch's wheels need 2.28.
  machine=$(uname -m)
  sysroot=$PWD/.dev/sysroot/$machine-conda-linux-gnu/sysroot
  [[ -d $sysroot ]] ||
    "$(type -P micromamba || type -P mamba || type -P conda)" create --yes --quiet \
      --prefix .dev/sysroot --override-channels --channel conda-forge \
      "sysroot_linux-${machine#x86_}=2.28"
  platform=manylinux_2_28_$machine
  export CFLAGS=--sysroot=$sysroot CXXFLAGS=--sysroot=$sysroot
fi

rm -rf build/wheel
CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)} \
  pip wheel --no-deps --wheel-dir build/wheel "${1:-.}"
python -B tools/repair_wheel.py build/wheel/*.whl --plat "$platform" --wheel-dir dist

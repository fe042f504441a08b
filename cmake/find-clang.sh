#!/usr/bin/env bash
# Prints the path of a clang++ that has libFuzzer and the sanitizers' runtimes: $CLANGXX or an installed
# one, else conda-forge's, which it puts in .deps/clang.
set -euo pipefail
prefix=$(cd "$(dirname "$0")/.." && pwd)/.deps/clang

has_runtimes() {
  echo 'extern "C" int LLVMFuzzerTestOneInput() { return 0; }' |
    "$1" -fsanitize=fuzzer,address -x c++ - -o /dev/null 2>/dev/null
}

if has_runtimes "${CLANGXX:-clang++}"; then
  command -v "${CLANGXX:-clang++}"
  exit
fi
if [ ! -x "$prefix/bin/clang++" ]; then
  conda=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "This check needs clang with its runtimes: install clang and libclang-rt-dev, or micromamba." >&2
    exit 1
  }
  "$conda" create --quiet --yes --override-channels --channel conda-forge --prefix "$prefix" \
    clangxx=21 compiler-rt=21 gtest=1.14.0 >&2
fi
echo "$prefix/bin/clang++"

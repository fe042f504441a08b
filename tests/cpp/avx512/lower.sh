#!/usr/bin/env bash
# lower.sh OBJECT COMPILER-ARGUMENTS...: compiles AVX-512 source into an object that needs only AVX2.
# Clang turns most intrinsics into plain vector operations, which it can split to fit any processor.
# The others become calls to instructions.cc.
set -euo pipefail
object=$1
shift
clang=${CLANGXX:-clang++}

"$clang" -std=c++20 -O1 -fPIC -DNDEBUG -ffp-contract=off -S -emit-llvm -MD -MT "$object" -MF "$object.d" -o - "$@" |
  sed -E -e 's/"target-features"="[^"]*avx512[^"]*"/"target-features"="+avx2,+fma,+f16c,+bmi,+bmi2,+popcnt"/' \
    -e 's/@llvm\.x86\.(avx512\.|(vgf2p8))/@emulated.\2/' -e '/^declare .*@emulated\./s/ immarg//g' |
  "$clang" -O1 -fPIC -ffp-contract=off -Xclang -disable-llvm-passes -c -x ir - -o "$object"

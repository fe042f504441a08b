#!/usr/bin/env bash
# Installs a build, moves it, and uses it from outside the checkout as a user would.
set -euo pipefail
shopt -s nullglob

root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cmake --install "$1" --prefix "$scratch/staged" >/dev/null
mv "$scratch/staged" "$scratch/prefix"
cd "$scratch"

check_library() {
  local library
  library=$(find prefix -name "$1.so")
  readelf -d "$library" | grep -E "SONAME.*$1\.so\.[0-9]"
  if nm -D --defined-only --format=just-symbols "$library" | grep -v "^$2"; then
    echo "$1 exports the names above, but may export only $2*" >&2
    exit 1
  fi
}

build() {
  cmake -S "$1" -B "$1/build" -DCMAKE_PREFIX_PATH="$scratch/prefix" \
    -DCMAKE_{C,CXX}_FLAGS="-Wall -Wextra -Wpedantic -Wconversion -Wshadow -Werror" \
    -DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON >/dev/null
  cmake --build "$1/build" -j >/dev/null
}

check_library libgatequant gq_
check_library libgatequant_aclnn acl

for example in c cpp ascend; do
  cp -R "$root/examples/$example" .
  build "$example"
  "$example/build/example" | diff "$example/expected.txt" -
  echo "examples/$example: passed"
done

# Each C or C++ block of the manual is a whole program. A text block right after it is what it prints.
mkdir samples
cp "$root/tests/install/CMakeLists.txt" samples
awk '
  /^```(c|cpp|c\+\+)$/ && !out {
    name = FILENAME; sub(/.*\//, "", name); sub(/\.md$/, "", name)
    sample = "samples/" name "-line-" FNR
    out = sample ($0 == "```c" ? ".c" : ".cc"); next
  }
  /^```text$/ && !out && sample { out = sample ".txt"; next }
  /^```$/ && out { close(out); out = ""; next }
  out { print > out; next }
  /./ { sample = "" }' "$root"/*.md "$root"/docs/*.md
build samples
for source in samples/*.c samples/*.cc; do
  sample=$(basename "${source%.*}")
  "samples/build/$sample" >printed.txt
  if [[ -f samples/$sample.txt ]]; then diff "samples/$sample.txt" printed.txt; fi
  echo "$sample: passed"
done

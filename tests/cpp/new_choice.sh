#!/usr/bin/env bash
# A choice that is added to any list of choices.h, and handled nowhere, must not compile.
#   new_choice.sh COMPILER
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
copy=$(mktemp -d)
trap 'rm -r "$copy"' EXIT
cp -r "$root/include/gatequant" "$copy"

compiles() {
  "$1" -std=c++20 -fsyntax-only -Werror=switch -I "$copy" -I "$root/src" \
    "$root"/src/ops/{presets,call,tensors}.cc "$root/src/reference/backend.cc" 2>/dev/null
}

compiles "$1" || { echo "The unchanged lists must compile."; exit 1; }
for list in $(grep -oP '^#define \KGQ_\w+(?=\(X\))' "$root/include/gatequant/choices.h"); do
  sed "s/^#define $list(X)/& X(GQ_NEW, 99, kNew, \"new\")/" "$root/include/gatequant/choices.h" >"$copy/gatequant/choices.h"
  if compiles "$1"; then echo "$list takes a new choice that nothing handles."; exit 1; fi
  echo "$list: refused"
done

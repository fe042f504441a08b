#!/usr/bin/env bash
# `make gpu-check`. Usage: check_gpu.sh DEPENDENCIES [--rehearse]
# A failed check does not stop the later ones, since time on a GPU is dear.
set -euo pipefail
cd "$(dirname "$0")/../.."
dependencies=$1
rehearse=${2:-}
build=$PWD/build/gpu
program=$build/native/tests/cuda/gatequant_cuda_gpu_test
failed=()

check() {
  echo "== $1 (after $SECONDS s)"
  "${@:2}" || failed+=("$1")
}

architecture=$([ -n "$rehearse" ] && echo 90 || echo native)
options="-DGATEQUANT_CUDA=ON;-DCMAKE_CUDA_ARCHITECTURES=$architecture;-DGATEQUANT_AVX512=OFF"
options+=";-DGATEQUANT_HIGHWAY_INCLUDE=$dependencies"

"$PYTHON" -m pip install --quiet --disable-pip-version-check --no-index --no-deps --no-build-isolation \
  --upgrade --target "$build/site" . -C "build-dir=$build/python" -C "cmake.args=$options" &
package=$!
IFS=';' read -ra cmake_options <<<"$options"
cmake -B "$build/native" --log-level=WARNING "${cmake_options[@]}" -DGATEQUANT_TESTS=ON -DGATEQUANT_CUDA_TESTS=ON \
  -DGATEQUANT_GTEST_FROM_SOURCE=ON "-DFETCHCONTENT_SOURCE_DIR_GOOGLETEST=$dependencies/googletest" >/dev/null
cmake --build "$build/native" -j "$(nproc)" --target gatequant_cuda_gpu_test >/dev/null
wait $package

# With -S, an editable install's import hook cannot put another build in this one's place.
PYTHONPATH=$build/site$("$PYTHON" -c 'import sys; print(":".join(sys.path))')
export PYTHONPATH PYTHONUNBUFFERED=1
python=("$PYTHON" -S)
"${python[@]}" -c 'import gatequant; assert gatequant.built_with_cuda()'

if [ -n "$rehearse" ]; then
  check "a missing device" "$program" --gtest_brief=1 --gtest_filter='AnyMachine.*'
else
  "${python[@]}" -c 'import torch; assert torch.cuda.is_available(), "this torch cannot use the GPU"'
  check "bytes against the reference" "$program" --gtest_brief=1
  for tool in memcheck racecheck; do
    check "$tool" env GATEQUANT_TEST_CASES=30 timeout 90 compute-sanitizer --tool $tool --error-exitcode 1 \
      "$program" --gtest_brief=1 --gtest_filter='*RandomCases*:*BrokenEnds*:*WholeTiles*:*AnyBlockCap*'
  done
fi
check "Python, pitfalls and graphs" "${python[@]}" -m pytest --quiet -p no:cacheprovider tests/python/test_cuda.py
check "scaled products" "${python[@]}" -m pytest --quiet -p no:cacheprovider tests/python/nn/test_nn_scaled.py
check speed "${python[@]}" bench/gpu.py ${rehearse:+"$rehearse"}

echo "== finished after $SECONDS s"
if [ ${#failed[@]} -gt 0 ]; then
  printf 'Failed: %s\n' "${failed[@]}" >&2
  exit 1
fi

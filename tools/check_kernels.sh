#!/usr/bin/env bash
# Builds the fill kernels without Paddle, and checks them under the address and undefined-behaviour
# sanitizers. On a CPU without AVX-512, SIMDe (Debian: libsimde-dev) emulates that path's intrinsics.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

emulate=OFF
if [[ $(uname -m) == x86_64 ]] && ! grep -qw avx512vl /proc/cpuinfo; then
  if "${CXX:-c++}" -E -x c++ - <<<'#include <simde/x86/avx512.h>' >/dev/null 2>&1; then
    emulate=ON
    echo "This CPU lacks AVX-512, so that path runs through SIMDe."
  else
    echo "This CPU lacks AVX-512 and SIMDe is not installed, so that path is only compiled."
  fi
fi

cmake -S "$root/tools/kernels" -B "$build" -DEMULATE_AVX512=$emulate \
  -DCMAKE_CXX_FLAGS="-g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all" >/dev/null
cmake --build "$build" --parallel "$(nproc)" >/dev/null
"$build/check_cpu"

#!/usr/bin/env bash
# Compiles the CUDA code wherever nvcc exists, and runs the stand-alone program if there is a GPU.
#
#   tools/check_cuda.sh           the stand-alone program, which needs nvcc alone
#   tools/check_cuda.sh PYTHON    also the native module, for the paddlepaddle-gpu in that Python
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
if ! nvcc=$(command -v "${CUDACXX:-nvcc}"); then
  echo "There is no nvcc, so the CUDA code was not compiled."
  exit 0
fi
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

# One architecture is enough to show that the code compiles.
architecture=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | head -n 1 | tr -d .) || true
[[ $architecture =~ ^[0-9]+$ ]] || architecture=80

flags=(-std=c++17 -O3 "-arch=sm_$architecture" --fmad=false -Xcompiler=-ffp-contract=off)
if "$nvcc" -E -x c++ /dev/null -include curand.h >/dev/null 2>&1; then
  flags+=(-DWITH_CURAND -lcurand)
fi
kernels=$root/paddle_dtensor_ext/csrc/kernels
"$nvcc" "${flags[@]}" -I"$kernels" -o "$build/check_gpu" "$root/tools/kernels/check_gpu.cu" \
  "$kernels"/{cuda_fill.cu,cpu_fill.cc,batch_portable.cc}
echo "Compiled the stand-alone program for sm_$architecture."
"$build/check_gpu" || [[ $? == 77 ]]

if (($#)); then
  # CUDACXX makes the build take this nvcc, even if its version is not Paddle's.
  CUDACXX=$nvcc CUDAARCHS=$architecture PADDLE_DTENSOR_CACHE=$build PYTHONPATH=$root "$1" - <<'PYTHON'
import sys

from paddle_dtensor_ext.fill import keys
from paddle_dtensor_ext.runtime import build, version

if not version.CUDA:
    sys.exit(f"{version.describe()} is not a CUDA build. Pass a Python that has paddlepaddle-gpu.")
if b".nv_fatbin" not in build.ensure_built().read_bytes():
    sys.exit("The native module was built without its CUDA kernels.")
keys.draw_key()
print(f"Compiled and loaded the native module with its CUDA kernels, for {version.describe()}.")
PYTHON
fi

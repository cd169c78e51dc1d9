#!/usr/bin/env bash
# Builds the manylinux wheel into dist/, with conda-forge's compiler in place of a container.
source "$(dirname "$0")/common.sh"
source scripts/conda_forge.sh
source scripts/nvcc/provide.sh

folder="$PWD/build/wheel"
machine="$(uname -m)"
case "$machine" in
  x86_64) platform=linux-64 ;;
  aarch64) platform=linux-aarch64 ;;
  *) die "wheels are built for x86_64 and aarch64, not for $machine" ;;
esac

from_conda_forge "$folder/compiler" "gxx_impl_$platform=12" "sysroot_$platform=2.28"
# The newest libstdc++ that manylinux_2_28 lets a wheel count on.
from_conda_forge "$folder/runtime" --no-deps libstdcxx-ng=7.5
install_requirements requirements-wheel.txt
need_nvcc

export CXX="$folder/compiler/bin/$machine-conda-linux-gnu-g++"
export CUDAHOSTCXX="$CXX"
# Exceptions pass between the extension and nanobind-backend, so both must use the system's
# libstdc++. As in the manylinux images, only what that old one lacks is linked statically.
mkdir -p "$folder/link"
echo "GROUP(\"$folder/runtime/lib/libstdc++.so.6\" \"$("$CXX" -print-file-name=libstdc++.a)\")" \
  >"$folder/link/libstdc++.so"
# conda-forge's own specs would add the compiler's folder to the binaries' search path.
export LDFLAGS="-L$folder/link -specs=builtin.specs"
unset CUDAARCHS CPPFLAGS CXXFLAGS CUDAFLAGS # They may be meant for this machine alone.
export HALFSTEP_WERROR="" # This GCC sees bounds errors in std::vector where there are none.

echo "Building the wheel"
rm -rf "$folder/built" "$folder/repaired"
HALFSTEP_PORTABLE=1 python -m pip wheel --verbose --no-build-isolation --no-deps \
  -Cbuild-dir="$folder/cmake" --wheel-dir "$folder/built" .
# The extension shares the libgomp that PyTorch has loaded.
auditwheel repair --exclude libgomp.so.1 --plat "manylinux_2_28_$machine" --only-plat \
  --wheel-dir "$folder/repaired" "$folder"/built/*.whl
abi3audit --strict --summary "$folder"/repaired/*.whl

mkdir -p dist
rm -f dist/halfstep-*-abi3-*_"$machine".whl
mv "$folder"/repaired/*.whl dist
du -h dist/halfstep-*-abi3-*_"$machine".whl

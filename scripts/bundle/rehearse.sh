#!/usr/bin/env bash
# Runs a command of the bundle as an offline host would: unpacked elsewhere, with no network, and with the
# checkout and its environments hidden. By default it checks the programs, rebuilds them and checks them again.
#
# Usage: rehearse.sh [PYTHON_WITH_TORCH [COMMAND...]]
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd -P)
# shellcheck source=scripts/environment.sh
source "$root/scripts/environment.sh"
prefix=$(environment_prefix "$root" cuda)

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
tar -C "$folder" -xf "$root/build/lockstep-bundle.tar.xz"
python=${1:-$folder/host/bin/python}
shift || true
check='./gpu-check --device cpu --only first collectives'
(($# > 0)) || set -- bash -c "$check && ./rebuild && $check"

# The CUDA environment plays the host: it lends Python, PyTorch and the build tools, but no other headers.
mkdir -p "$folder"/{host,tools,ccache,headers} "$cache/ccache"
ln -s "$folder"/host/bin/{ccache,cmake,ninja,python3} "$folder/tools"
compiler=$folder/host/bin/x86_64-conda-linux-gnu
variables=(HOME="$folder" PATH="$folder/tools:/usr/sbin:/usr/bin:/sbin:/bin" PYTHON="$python"
  CC="$compiler-gcc" CXX="$compiler-g++" CUDACXX="$folder/host/bin/nvcc" CUDAHOSTCXX="$compiler-g++"
  CMAKE_BUILD_TYPE=None CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_DIR="$folder/ccache" CCACHE_BASEDIR="$folder"
  CCACHE_NOHASHDIR=1 CCACHE_COMPILERCHECK=content "CCACHE_SLOPPINESS=pch_defines,time_macros")
namespaces=(--mount --net)
((EUID == 0)) || namespaces+=(--map-root-user)

cd "$folder/lockstep-bundle"
# shellcheck disable=SC2016  # the inner shell expands them
unshare "${namespaces[@]}" env -i "${variables[@]}" bash -ec '
  ip link set lo up
  mount --bind "$1" ../host
  mount --bind "$2/ccache" ../ccache
  cp -r ../host/include/python3.* ../headers
  for hidden in ../host/include ../host/lib/cmake "$2" "$3"; do mount -t tmpfs none "$hidden"; done
  cp -r ../headers/* ../host/include
  shift 3
  exec "$@"' - "$prefix" "$cache" "$root" "$@"

#!/usr/bin/env bash
# Runs a command of the bundle as an offline host would: unpacked elsewhere, with a pip-installed PyTorch, no
# network, and the checkout and its environments hidden. Needs root, for the namespaces.
#
# Usage: rehearse.sh PYTHON_WITH_TORCH [COMMAND...]    (default: ./gpu-check --device cpu)
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd -P)
# shellcheck source=scripts/environment.sh
source "$root/scripts/environment.sh"
python=$1
shift
(($# > 0)) || set -- ./gpu-check --device cpu --repeats 1

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
tar -C "$folder" -xf "$root/build/lockstep-bundle.tar.xz"
cd "$folder/lockstep-bundle"
# shellcheck disable=SC2016
unshare --mount --net env -i HOME="$folder" PATH=/usr/local/cuda/bin:/usr/sbin:/usr/bin:/sbin:/bin PYTHON="$python" \
  bash -c 'ip link set lo up && mount -t tmpfs none "$1" && mount -t tmpfs none "$2" && shift 2 && exec "$@"' \
  - "$root" "$cache" "$@"

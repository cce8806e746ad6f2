#!/usr/bin/env bash
# ./run lint calls this with the linters on PATH and both builds configured.
set -euo pipefail
cd "$(dirname "$0")/.."

files() { git ls-files --cached --others --exclude-standard -- "$@" | while read -r f; do [[ ! -e $f ]] || echo "$f"; done; }
mapfile -t cpp < <(files '*.cpp' '*.h' '*.cu' ':!tests/fixtures')
mapfile -t shell < <(files run .ci/run '*.sh' '*.bash' scripts/bundle/{activate,gpu-check,rebuild})
export RUFF_CACHE_DIR=$LOCKSTEP_CACHE/ruff MYPY_CACHE_DIR=$LOCKSTEP_CACHE/mypy

alone=()
[[ " $* " != *' --alone '* ]] || alone=(--alone)
if [[ " $* " == *' --fix '* ]]; then
  clang-format -i "${cpp[@]}"
  ruff check --fix-only --quiet
  ruff format --quiet
fi

status=0
clang-format --dry-run --Werror "${cpp[@]}" || status=1
shellcheck -x "${shell[@]}" || status=1
ruff format --check --quiet || status=1
ruff check --quiet || status=1
mypy || status=1
python scripts/tidy.py "$LOCKSTEP_CACHE/tidy" "${alone[@]}" "${cpp[@]}" || status=1
exit "$status"

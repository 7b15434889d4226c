#!/usr/bin/env bash
# Tests Shoal at one end of the version ranges in pyproject.toml:
#   scripts/ranges.sh lowest|highest [arguments for pytest]
# Each end takes about 6 GB, in a venv that is kept in $RANGES (by default .ranges) for the next run.
set -euo pipefail
cd "$(dirname "$0")/.."
end=${1:-}
[[ $end == lowest || $end == highest ]] || { echo "usage: $0 lowest|highest [arguments for pytest]" >&2; exit 2; }
shift
venv=${RANGES:-$PWD/.ranges}/$end
"${PYTHON:-python3}" -m venv "$venv"
export PATH="$venv/bin:$PATH:$PWD/.tools/bin"

: >"$venv/pins.txt"
if [[ $end == lowest ]]; then
    # Only what Shoal runs with is held down. The tools that test it have no declared range.
    pip install --quiet uv
    uv pip compile --quiet pyproject.toml --extra gpu --resolution lowest-direct >"$venv/pins.txt"
fi
pip install --quiet --no-compile --upgrade --upgrade-strategy eager --constraint "$venv/pins.txt" --editable ".[dev,gpu]"
# Torch's CUDA build pins Triton, but beside its CPU build an install takes the newest.
if [[ $end == highest ]]; then pip install --quiet --no-compile --upgrade --no-deps triton; fi
pip list --format freeze --exclude-editable
if (($# == 0)); then set -- -n 2 --dist loadfile; fi
exec pytest "$@"

#!/usr/bin/env bash
# Every test that uses the GPU, then the headline benchmarks. It needs 80 GB to itself and no network.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH=src${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
failed=0

step() {
    local began=$SECONDS
    "$python" "$@" || failed=1
    echo "-- $((SECONDS - began)) s: $*"
}

OMP_NUM_THREADS=1 step -m pytest -q -n "${WORKERS:-14}" --dist worksteal -m "not (hub or large or cpu)"
step -m pytest -q -m large
step benchmarks/gpu_rounds.py "$@"
step benchmarks/selection.py
echo "-- $SECONDS s in all"
exit $failed

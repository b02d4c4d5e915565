#!/usr/bin/env bash
# Builds, tests, sanitizes and benchmarks on a GPU machine with no network.
#
#   bench/gpu_check.sh RESULTS_FOLDER [STAGE...] [-- OPTIONS OF python -m bench]
#
# The stages are build, doctor, test, sanitize and bench; the default is all. Each writes STAGE.log to the
# folder, and bench also results.jsonl and report.md. Only a failed build stops the later stages.
# TEST_ARGS replaces "-m gpu", the tests to run; JOBS is the number of processes that share the GPU.
set -uo pipefail

if [[ $# -eq 0 || $1 == -* ]]; then
    sed -n '2,8s/^# \?//p' "$0" >&2
    exit 2
fi
mkdir -p "$1" && results=$(realpath "$1") && cd "$(dirname "$0")/.." || exit 2
shift
stages=()
while [[ $# -gt 0 && $1 != -- ]]; do
    [[ $1 =~ ^(build|doctor|test|sanitize|bench)$ ]] || { echo "unknown stage: $1" >&2 && exit 2; }
    stages+=("$1")
    shift
done
[[ ${#stages[@]} -gt 0 ]] || stages=(build doctor test sanitize bench)
groups=layer,dropout,forward,bfloat16,structures,widths,locality,drop-in,new-graph,training,all-pairs,pair-losses
groups+=,heads,softmax,edge-term,batches,gcn,gat,steps,residual-training,tiny,pyg-models
bench_options=(--set standard --device cuda --group "$groups" "${@:2}")
jobs=${JOBS:-$(($(nproc) < 10 ? $(nproc) : 10))}
deadline=${DEADLINE:-470}
# The processes already fill the cores, and a pool of compilers in each is slow to start and to stop.
export PYTHONUNBUFFERED=1 TORCHINDUCTOR_COMPILE_THREADS=1

wanted() { [[ " ${stages[*]} " == *" $1 "* ]]; }

# Runs a command for at most $1 seconds, and never past the script's deadline.
within() {
    local left=$((deadline - SECONDS))
    ((left > 0)) || return 124
    timeout --kill-after=5 $(($1 < left ? $1 : left)) "${@:2}"
}

stage_build() {
    FASTFAGCN_CUDA=ON within 240 python3 -m pip install --no-index --no-deps --no-build-isolation -e .
}

# Whatever this misses is compiled when it is measured. pytest exits with 5 if the filters leave nothing.
stage_compile() {
    within 120 python3 -m bench compile "${bench_options[@]}" "$@" || (($? == 5))
}

stage_doctor() {
    within 240 python3 -m fastfagcn doctor
}

stage_test() {
    # shellcheck disable=SC2086  # several arguments on purpose
    OMP_NUM_THREADS=2 within 240 python3 -m pytest -q -n "$jobs" --tb=short --durations=5 ${TEST_ARGS:--m gpu}
}

sanitize_with() {
    # Without torch's cache, each tensor is an allocation of its own, so that an overrun is seen.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 within 180 compute-sanitizer --tool "$1" --error-exitcode 1 \
        --print-limit 10 python3 tests/kernels/sanitizer_cases.py 2>&1 | sed -u "s/^/$1: /"
}

stage_sanitize() {
    local status=0
    sanitize_with racecheck &
    sanitize_with memcheck || status=$?
    wait $! || status=$?
    return $status
}

stage_bench() {
    local status=0
    within "$deadline" python3 -m bench "${bench_options[@]}" --out "$results/results.jsonl" || status=$?
    # A run that was cut short has saved what it measured.
    python3 -m bench report "$results/results.jsonl" >"$results/report.md" || status=$?
    return $status
}

run() {
    local started=$SECONDS status=0
    "stage_$1" "${@:2}" >>"$results/$1.log" 2>&1 || status=$?
    case $status in
    0) echo "== $1: passed in $((SECONDS - started)) s: $(tail -n 1 "$results/$1.log")" ;;
    124 | 137) echo "== $1: OUT OF TIME after $((SECONDS - started)) s" ;;
    *) echo "== $1: FAILED after $((SECONDS - started)) s" ;;
    esac
    ((status == 0)) || tail -n 25 "$results/$1.log"
    return $status
}

failed=0
# The layer's peers need no extension, so they compile while it builds.
if wanted bench; then run compile --jobs "$jobs" bench/test_layer.py & fi
if wanted build; then run build || failed=1; fi
# This fails, with the reason, where the package would fall back to Triton.
python3 -c 'import torch; from fastfagcn.kernels.backends import choose_backend
choose_backend("cuda", torch.device("cuda", 0))' || failed=1
wait
((failed == 0)) || exit 1

# These share the machine. The benchmarks then have it to themselves.
if wanted bench; then run compile --jobs $((jobs / 2 + 1)) --ignore=bench/test_layer.py & fi
if wanted sanitize; then run sanitize & fi
sanitizer=${!:-}
if wanted doctor; then run doctor & fi
doctor=${!:-}
if wanted test; then run test || failed=1; fi
if wanted sanitize; then wait "$sanitizer" || failed=1; fi
if wanted doctor; then wait "$doctor" || failed=1; fi
wait
if wanted bench; then
    run bench || failed=1
    sed '/^Times are medians/,$d' "$results/report.md"
fi
echo "== $SECONDS s in all; logs in $results"
exit $failed

#!/usr/bin/env bash
# Installs the committed tree in three ways, and with each runs train, doctor and bench on a CSV outside the
# checkout. It compiles three times, so it is for releases rather than for CI.
#
#   a wheel      with the default build
#   an sdist     with an nvcc that is too old
#   a git URL    with CUDA kernels for sm_75 alone, which no other card can run
#
# It needs nvcc, and an environment with the dependencies, the bench extra and `build`.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH FASTFAGCN_CUDA CUDAARCHS

python3 - <<'PYTHON'
import numpy as np

rng = np.random.default_rng(0)
np.savetxt("edges.csv", rng.integers(500, size=(4000, 2)), "%d", ",", header="source,target", comments="")
size = rng.standard_normal(500)
table = np.column_stack([np.arange(500), size > 0, size])
np.savetxt("nodes.csv", table, ["%d", "%d", "%f"], ",", header="id,label,size", comments="")
PYTHON

# Runs a command with its output in the file $1, and shows that and its errors only if it fails.
quietly() { "${@:2}" >"$1" 2>errors.log || { cat "$1" errors.log && exit 1; }; }

# Installs from $1. The doctor must then say $2 about the CUDA kernels.
try() {
    echo "== $1"
    rm -rf site
    quietly install.log python3 -m pip install --no-deps --no-cache-dir --target site "$1"
    [[ ! -e site/bench ]]
    local fastfagcn=(env PYTHONPATH="$scratch/site" site/bin/fastfagcn)
    quietly train.log "${fastfagcn[@]}" train edges.csv --nodes nodes.csv --model fagcn --epochs 50
    grep "^test" train.log
    quietly doctor.log "${fastfagcn[@]}" doctor
    grep "^CUDA kernels: .*$2" doctor.log || { cat doctor.log && exit 1; }
    grep "uses the\|^ok" doctor.log
    quietly bench.log "${fastfagcn[@]}" bench edges.csv --nodes nodes.csv --seconds 0.01
    grep "^| training" bench.log
}

git clone --quiet "$checkout" clone
quietly build.log python3 -m build --outdir dist clone
try dist/*.whl "built with nvcc .* sm_90"
CUDACXX=$scratch/clone/tests/kernels/old_nvcc try dist/*.tar.gz "could not compile for"
CUDAARCHS=75-real try "git+file://$checkout" "built with nvcc .* for 75-real"

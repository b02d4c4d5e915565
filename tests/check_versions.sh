#!/usr/bin/env bash
# Tests the checkout with the lowest versions that pyproject.toml allows, and with the newest ones.
#
#   tests/check_versions.sh FOLDER [lowest | newest | uncapped] [ARGUMENTS OF pytest]
#
# uncapped runs only if it is named. It ignores our upper limits, to show whether they can go.
# FOLDER keeps a virtual environment for each, of about 6 GB. The lowest also gets torch-sparse, which takes
# a quarter of an hour to compile, unless TORCH_SPARSE=no. Build the extension first, with tests/run.sh: one
# build serves all. uv installs the rest, so that no constraint of this machine's pip holds a version back.
set -euo pipefail

if [[ $# -eq 0 || $1 == -* ]]; then
    sed -n '2,9s/^# \?//p' "$0" >&2
    exit 2
fi
folder=$(realpath "$1")
shift
ends=(lowest newest)
if [[ ${1:-} =~ ^(lowest|newest|uncapped)$ ]]; then ends=("$1") && shift; fi
cd "$(dirname "$0")/.."
unset UV_CONSTRAINT UV_OVERRIDE UV_EXCLUDE_NEWER UV_RESOLUTION

# What the package needs at the end $1, and then the tools of the tests.
requirements() {
    python3 - "$1" <<'PYTHON'
import re, sys, tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
for line in project["dependencies"]:
    forms = {"lowest": line.replace(">=", "=="), "newest": line, "uncapped": re.sub(r",<[\d.]+", "", line)}
    print(forms[sys.argv[1]])
extras = project["optional-dependencies"]
print(*(line for line in extras["bench"] + extras["test"] if not line.startswith("fastfagcn")), sep="\n")
PYTHON
}

failed=0
for end in "${ends[@]}"; do
    python=$folder/$end/bin/python
    [[ -x $python ]] || uv venv --quiet --python python3 "$folder/$end"
    requirements "$end" >"$folder/$end.txt"
    uv pip install --quiet --python "$python" --upgrade --requirements "$folder/$end.txt" wheel
    settings=() left_out=()
    if [[ $end == lowest && ${TORCH_SPARSE:-} != no ]]; then
        FORCE_ONLY_CPU=1 uv pip install --quiet --python "$python" --no-build-isolation torch-scatter torch-sparse
        # PyG takes a torch-sparse that fails to load for a missing one, and its tests would then skip.
        "$python" -c "import torch_sparse"
    fi
    if [[ $end == lowest ]]; then
        # Later versions of torch set these themselves for a compilation with fullgraph=True.
        settings=(TORCHDYNAMO_CAPTURE_DYNAMIC_OUTPUT_SHAPE_OPS=1 TORCHDYNAMO_CAPTURE_SCALAR_OUTPUTS=1)
        left_out=(
            # PyG 2.6's own to_hetero fails on torch 2.8.
            --deselect=tests/nn/test_drop_ins_tools.py::test_heterogeneous_models
            --deselect=tests/nn/test_fa_conv_unfused.py::test_heterogeneous_models
            --deselect=tests/rewriting/test_tools.py::test_to_hetero
            # torch 2.8 cannot trace a mean into a number of rows that the data decides, so it runs as written.
            "--deselect=tests/rewriting/test_other_styles.py::test_a_style[hypergraph]"
            # Triton 3.4 needs ROCm's linker to compile for AMD.
            --deselect=tests/kernels/test_gather_triton.py
        )
    fi
    echo "== $end"
    export PYTHONPATH=$PWD OMP_NUM_THREADS=1
    "$python" -m fastfagcn doctor || failed=1
    env "${settings[@]}" "$python" -m pytest -q "${left_out[@]}" "$@" || failed=1
done
exit $failed

#!/usr/bin/env bash
# Installs the committed tree from a wheel, an sdist and a git URL, with and without the CUDA kernels, and
# trains with each outside the checkout. It compiles six times, so it is for releases rather than for CI.
# Run it in an environment that has the dependencies and `build`.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

for cuda in OFF ON; do
    export FASTFAGCN_CUDA=$cuda
    git clone --quiet "$checkout" "clone-$cuda"
    python3 -m build --outdir "dist-$cuda" "clone-$cuda" >build.log 2>&1 || { cat build.log && exit 1; }
    for source in "dist-$cuda"/*.whl "dist-$cuda"/*.tar.gz "git+file://$checkout"; do
        rm -rf site
        python3 -m pip install --quiet --no-deps --no-cache-dir --target site "$source"
        export PYTHONPATH=$scratch/site
        python3 -c "import fastfagcn as ff
assert ff.__file__.startswith('$scratch'), ff.__file__
assert ('cuda' in ff.available_backends()) == ('$cuda' == 'ON')"
        echo "CUDA $cuda, $source: $(site/bin/fastfagcn train "$@" 2>/dev/null | head -n 1)"
        unset PYTHONPATH
    done
done

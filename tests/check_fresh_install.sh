#!/usr/bin/env bash
# Installs the committed tree as a new user would: by uv, from a git URL, into an empty environment and with
# no constraint. Outside the checkout, it then runs the README's Python example, `train` and `doctor`.
# It needs uv, and downloads several GB unless uv has them in its cache.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH UV_CONSTRAINT UV_OVERRIDE UV_EXCLUDE_NEWER UV_RESOLUTION

uv venv --quiet --python python3 venv
uv pip install --quiet --python venv "git+file://$checkout@$(git -C "$checkout" rev-parse HEAD)"

echo "== the README's example"
git -C "$checkout" show HEAD:README.md | sed -n '/^```python$/,/^```$/{/^```/!p}' >example.py
grep "fastfagcn" example.py
venv/bin/python example.py
echo "== train"
venv/bin/fastfagcn train
echo "== doctor"
venv/bin/fastfagcn doctor

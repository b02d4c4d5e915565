#!/usr/bin/env bash
# Installs the package with its test tools into .venv, then lints, type-checks and tests it.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

[[ -x .venv/bin/python ]] || python3 -m venv .venv
export PATH=$PWD/.venv/bin:$PATH
python -m pip install --quiet -e ".[test,lint]"

ruff check .
ruff format --check .
mypy
OMP_NUM_THREADS=1 python -m pytest -q --numprocesses=auto --maxprocesses=8 --dist=worksteal "$@"

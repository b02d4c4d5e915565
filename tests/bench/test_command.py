"""The suite runs pytest itself, so these tests start it in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bench.cases import OURS, SETS, Scope
from bench.results import MEASURED, OUT_OF_MEMORY, read_run

ROOT = Path(__file__).parents[2]


def run_bench(*arguments):
    command = [sys.executable, "-m", "bench", "--seconds=0.001", *map(str, arguments)]
    # pytest-benchmark switches itself off if it believes that it runs in one of xdist's workers.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)


def test_own_edge_list(tmp_path):
    edges, out = tmp_path / "my edges.csv", tmp_path / "out.jsonl"
    np.savetxt(edges, np.random.default_rng(0).integers(300, size=(2000, 2)), "%d", ",")
    done = run_bench("--on", edges, "--width=7", "--group=!machine", "--peer=!*compiled*", "--out", out)
    assert done.returncode == 0, done.stdout + done.stderr
    cases = read_run(out).cases
    assert {"layer", "dropout", "forward", "drop-in", "training", "ops"} <= {case.group for case in cases}
    assert all(case.graph == str(edges) and OURS in row for case, row in cases.items())
    assert all(result.status == MEASURED for row in cases.values() for result in row.values())
    assert "| my edges.csv, F=7 |" in done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_out_of_memory_is_a_result(tmp_path):
    # PyG's first tensor of messages takes 1.6 GiB, and all of ours 0.1 GiB.
    edges, out = tmp_path / "edges.csv", tmp_path / "out.jsonl"
    np.savetxt(edges, np.random.default_rng(0).integers(1000, size=(100_000, 2)), "%d", ",")
    options = ["--width=4096", "--group=forward", f"--peer={OURS},PyG,bag", "--device=cpu", "--memory=1.5"]
    done = run_bench("bench/test_layer.py", "--on", edges, *options, "--out", out)
    assert done.returncode == 0, done.stdout + done.stderr
    (row,) = read_run(out).cases.values()
    assert {peer: row[peer].status for peer in row} == {OURS: MEASURED, "PyG": OUT_OF_MEMORY, "bag": MEASURED}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", SETS)
def test_plans_name_known_graphs_once(name, device, pytestconfig):
    pytestconfig.addinivalue_line("markers", "plan: see bench/conftest.py")
    from bench import graphs, test_cliffs, test_drop_in, test_layer, test_models, test_ops, test_preparation

    modules = (test_cliffs, test_drop_in, test_layer, test_models, test_ops, test_preparation)
    plans = [value for module in modules for key, value in vars(module).items() if key.startswith("plan")]
    pairs = [(case, peer) for plan in plans for case, peers in plan(Scope(name, device)) for peer in peers]
    assert len(set(pairs)) == len(pairs)
    from_files = {case.graph for case, _ in pairs if not graphs.is_generated(case.graph)}
    assert from_files <= (set() if name == "quick" else set(graphs.PUBLIC))

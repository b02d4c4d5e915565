"""The suite runs pytest itself, so these tests start it in a process of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from bench.__main__ import main
from bench.cases import OURS, SETS, Scope
from bench.results import MEASURED, OUT_OF_MEMORY, read_run
from fastfagcn.kernels.native import extension

ROOT = Path(__file__).parents[2]


def run_bench(*arguments, program=("bench",), folder=ROOT, **variables):
    command = [sys.executable, "-m", *program, "--seconds=0.001", *map(str, arguments)]
    # pytest-benchmark switches itself off if it believes that it runs in one of xdist's workers.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return subprocess.run(command, cwd=folder, env=environment | variables, capture_output=True, text=True)


def install_into(site):
    """The Python files as a wheel has them, with the extension that is already built."""
    site.mkdir(parents=True)
    steps = ["egg_info", f"--egg-base={site}", "build_py", f"--build-lib={site}"]
    subprocess.run([sys.executable, "setup.py", "--quiet", *steps], cwd=ROOT, check=True)
    shutil.copy(extension.__file__, site / "fastfagcn")


def test_own_edge_list_from_an_installation_inside_another_project(tmp_path):
    site = tmp_path / "environment" / "site"
    install_into(site)
    assert not (site / "bench").exists()
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --an-option-of-their-plugin\n")
    (tmp_path / "conftest.py").write_text("raise RuntimeError")
    edges = np.random.default_rng(0).integers(300, size=(2000, 3))
    np.savetxt(tmp_path / "my edges.csv", edges, "%d", ",", header="source,target,weight", comments="")
    rows = (f"{node},{node % 3},{node / 300}\n" for node in range(300))
    (tmp_path / "nodes.csv").write_text("".join(["who,kind,size\n", *rows]))
    done = run_bench(
        *("--width", 7, "my edges.csv", "--nodes=nodes.csv", "--label=kind", "--id=who"),
        *("--group=!machine", "--peer=!*compiled*"),
        program=("fastfagcn", "bench"),
        folder=tmp_path,
        PYTHONPATH=str(site),
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (out,) = (tmp_path / "results").iterdir()
    cases = read_run(out).cases
    assert {"layer", "dropout", "forward", "drop-in", "training", "ops"} <= {case.group for case in cases}
    assert all(case.graph == "./my edges.csv" and OURS in row for case, row in cases.items())
    assert all(result.status == MEASURED for row in cases.values() for result in row.values())
    assert "| my edges.csv, F=7 |" in done.stdout and "passed" not in done.stdout


@pytest.fixture
def given_to_pytest(monkeypatch, tmp_path):
    """Run the command with pytest left out, and return the arguments that it would have got."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with patch.object(pytest, "main", return_value=0) as started:
            assert main(list(arguments)) == 0
        return started.call_args.args[0]

    return run


@pytest.mark.parametrize(
    "arguments, is_overview",
    [
        ([], True),
        (["edges.csv", "--width=8"], True),
        (["--set=quick"], False),
        (["--peer=PyG"], False),
        (["-k", "spmm"], False),
        (["bench/test_ops.py"], False),
    ],
)
def test_the_default_is_an_overview(arguments, is_overview, given_to_pytest):
    given = given_to_pytest(*arguments)
    assert ("--peer=!*compiled*" in given) == is_overview and "--set=quick" in given
    assert [word for word in given if word.startswith("--on")] == ["--on=edges.csv"] * (
        "edges.csv" in arguments
    )


def test_a_folder_with_the_name_of_a_public_graph_is_the_users(given_to_pytest):
    assert "--on=squirrel" in given_to_pytest("squirrel")
    Path("squirrel").mkdir()
    assert "--on=./squirrel" in given_to_pytest("squirrel")


def test_a_missing_tool_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pytest_benchmark", None)
    with pytest.raises(SystemExit) as stopped:
        main([])
    assert stopped.value.code == 1 and "extra: pip install pytest-benchmark\n" in capsys.readouterr().err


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

import json
import math
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import fastfagcn as ff
from fastfagcn.cli import main
from fastfagcn.doctor import cases, checks, report
from fastfagcn.kernels import backends
from fastfagcn.kernels.interface import GATE_KINDS
from fastfagcn.kernels.native import extension
from fastfagcn.ops import feature_dropout


def doctor(capsys, *options):
    status = main(["doctor", "--json", *options])
    facts = json.loads(capsys.readouterr().out)
    assert facts["ok"] == (status == 0)
    return facts


@pytest.fixture
def failures(monkeypatch, capsys):
    """The names of the checks that fail on the CPU, in one variant, and with the training left out."""
    monkeypatch.setattr(checks, "_OTHERS", ())
    monkeypatch.setattr(checks, "_MODELS", ())

    def run():
        facts = doctor(capsys, "--device=cpu")
        assert not facts["ok"]
        return list(facts["devices"][0]["backends"][0]["failures"])

    return run


def break_kernel(monkeypatch, name, spoil):
    """`spoil(call)` runs after each call of that CPU kernel."""
    working = backends.KERNELS["cpu"]
    broken = Mock(wraps=working)
    setattr(broken, name, lambda executor, call: (getattr(working, name)(executor, call), spoil(call)))
    monkeypatch.setitem(backends.KERNELS, "cpu", broken)


def test_this_machine_passes(capsys, device):
    facts = doctor(capsys, "--device", device)
    assert facts["ok"], facts
    assert (
        facts["versions"]["fastfagcn"] == ff.__version__ and facts["versions"]["torch"] == torch.__version__
    )
    (examined,) = facts["devices"]
    assert examined["default"] == examined["backends"][0]["backend"] != "reference" and examined["reason"]


def test_every_op_has_a_case():
    ops = {name for name in ff.__all__ if ff._HOMES[name].startswith("ops.")}
    assert ops <= {name.partition(",")[0] for name in cases.CASES | cases.CPU_CASES}


def test_one_gate_that_is_off_by_a_thousandth_fails_alone(monkeypatch, failures):
    def spoil(call):
        if GATE_KINDS[call.walk.gate_kind] == "sigmoid" and call.walk.backward:
            call.out.mul_(1.001)

    break_kernel(monkeypatch, "aggregate", spoil)
    assert {name.split(" (")[0].split(", ")[1] for name in failures()} == {"sigmoid"}


def test_each_drop_in_layer_is_checked_on_the_kernels(monkeypatch, failures):
    break_kernel(monkeypatch, "aggregate", lambda call: call.out.mul_(1.001))
    layers = {name for name in ff.__all__ if hasattr(getattr(ff, name), "pyg_class")}
    assert len(layers) >= 4 and {f"{name} beside PyG's" for name in layers} <= set(failures())


def test_a_fault_in_the_residual_model_fails_the_default_model(monkeypatch):
    working = ff.ResidualFAGCN.forward
    monkeypatch.setattr(
        ff.ResidualFAGCN, "forward", lambda *given, **named: working(*given, **named) * math.nan
    )
    monkeypatch.setattr(checks, "CASES", {})
    (examined,) = report.examine("cpu")["devices"]
    assert list(examined["backends"][0]["failures"]) == ["training residual", "training auto"]


def run_with_broken(package, folder, *arguments):
    """Runs Python where importing `package` fails as PyG does on torch 2.16."""
    (folder / f"{package}.py").write_text("import torch\ntorch.jit.gone")
    paths = {"PYTHONPATH": os.pathsep.join([str(folder), str(Path(ff.__file__).parents[1])])}
    return subprocess.run(
        [sys.executable, *arguments], env=os.environ | paths, capture_output=True, text=True
    )


def test_a_name_whose_dependency_is_broken_gives_the_cause(tmp_path):
    error = run_with_broken("torch_geometric", tmp_path, "-c", "from fastfagcn import FAConv").stderr
    assert "torch_geometric.py" in error and "cannot import name" not in error
    assert error.splitlines()[-1].startswith("ImportError") and "attribute 'gone'" in error.splitlines()[-1]


@pytest.mark.parametrize("package", ["torch_geometric", "pandas"])
def test_a_broken_dependency_is_named_with_its_cause(tmp_path, package):
    done = run_with_broken(package, tmp_path, "-m", "fastfagcn", "doctor", "--device=cpu")
    cause = "AttributeError: module 'torch.jit' has no attribute 'gone'"
    assert done.returncode == 1 and f"\n{package} cannot be imported: {cause}" in done.stdout, done.stderr
    assert done.stdout.splitlines()[-1].startswith("FAILED") and package in done.stdout.splitlines()[-1]


def test_a_build_without_openmp_says_so(monkeypatch):
    monkeypatch.setattr(report, "checks_of", lambda *_: [])
    monkeypatch.setattr(extension, "LACKS_OPENMP", True, raising=False)
    assert "no OpenMP" in report.examine("cpu")["devices"][0]["reason"]
    monkeypatch.delattr(extension, "LACKS_OPENMP")
    assert "OpenMP" not in report.examine("cpu")["devices"][0]["reason"]


def test_one_nan_fails(monkeypatch, failures):
    break_kernel(monkeypatch, "edge_dot", lambda call: call.out[-1:].fill_(torch.nan))
    assert "edge_dot (float32, width 32)" in failures()


def test_a_faulty_sorter_fails(monkeypatch, failures):
    working = extension.EDGE_SORTERS["cpu"]
    broken = Mock(survey=working.survey, sort=lambda *given: working.sort(*given) | {"has_duplicates": False})
    monkeypatch.setitem(extension.EDGE_SORTERS, "cpu", broken)
    assert "sorting edges" in failures()


def test_a_kernel_that_raises_is_reported_as_text(monkeypatch, failures, capsys):
    monkeypatch.setattr(feature_dropout, "run_on", Mock(side_effect=RuntimeError("no\nluck")))
    assert main(["doctor", "--device=cpu"]) == 1
    text = capsys.readouterr().out
    assert "dropout (float32, width 32): RuntimeError: no luck" in text and "\nFAILED" in text


def test_a_bad_device_is_named(capsys):
    assert main(["doctor", "--device=abacus"]) == 1 and "abacus" in capsys.readouterr().err

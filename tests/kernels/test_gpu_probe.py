"""What happens on GPUs where the CUDA kernels are missing or cannot run. The GPUs here are pretended."""

import warnings
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import fastfagcn as ff
from fastfagcn.doctor import report
from fastfagcn.kernels import backends, captured_tensors, sort_edges
from fastfagcn.kernels.backends import choose_backend
from fastfagcn.kernels.native import extension

GOOD, OLD = torch.device("cuda", 0), torch.device("cuda", 1)
NO_IMAGE = "no kernel image is available for execution on the device"
has_cuda_build = pytest.mark.skipif(not hasattr(extension, "probe_gpu"), reason="needs a build with nvcc")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def two_gpus(monkeypatch):
    """An installation with CUDA kernels and Triton, on a machine with two GPUs."""
    card = SimpleNamespace(name="Tesla V100", major=7, minor=0, total_memory=2**34)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device", lambda index: nullcontext())
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(backends, "DEVICE_TYPES", {"cpu": "cpu", "cuda": "cuda", "triton": "cuda"})
    monkeypatch.setattr(backends, "_obstacles", {})
    monkeypatch.setattr(backends, "_defaults", {})


@pytest.fixture
def probe(two_gpus, monkeypatch):
    """The CUDA kernels load on the first GPU, and not on the second."""
    probe = Mock(side_effect=lambda index: NO_IMAGE if index == OLD.index else "")
    for name, value in {"probe_gpu": probe, "CUDA_BUILD": "nvcc 13.0 for sm_90", "NVCC_PROBLEM": ""}.items():
        monkeypatch.setattr(extension, name, value, raising=False)
    return probe


def test_each_gpu_is_probed_once_and_a_bad_one_gets_triton_with_one_warning(probe):
    with pytest.warns(RuntimeWarning, match=f"triton.*nvcc 13.0 for sm_90.*{NO_IMAGE}.*V100 .sm_70") as seen:
        chosen = [choose_backend(None, device) for device in (GOOD, OLD, GOOD, OLD)]
    assert chosen == ["cuda", "triton"] * 2 and len(seen) == 1 and probe.call_count == 2


def test_asking_for_cuda_where_it_cannot_run_is_an_error(probe):
    assert choose_backend("cuda", GOOD) == "cuda" and choose_backend("triton", OLD) == "triton"
    with pytest.raises(ValueError, match=f"cannot run on cuda:1.*{NO_IMAGE}"):
        choose_backend("cuda", OLD)


def test_without_triton_the_reference_steps_in(probe):
    del backends.DEVICE_TYPES["triton"]
    with pytest.warns(RuntimeWarning, match="reference"):
        assert choose_backend(None, OLD) == "reference"


def test_the_edge_sorter_follows(probe, monkeypatch):
    native, with_torch = Mock(), Mock()
    native.survey.side_effect = InterruptedError
    monkeypatch.setitem(extension.EDGE_SORTERS, "cuda", native)
    monkeypatch.setattr(sort_edges, "sort_edges_with_torch", with_torch)
    monkeypatch.setattr(sort_edges, "run_on", lambda device, kernel, *_: kernel())
    with pytest.warns(RuntimeWarning):
        assert sort_edges.sort_edges(Mock(device=OLD), 3, 3, False, False) is with_torch.return_value
    with pytest.raises(InterruptedError):
        sort_edges.sort_edges(Mock(device=GOOD), 3, 3, False, False)


def test_the_first_probe_may_come_inside_a_compiled_function(probe):
    def scaled(x):
        return x * (choose_backend(None, OLD) == "triton") * (choose_backend("cuda", GOOD) == "cuda")

    with warnings.catch_warnings(action="ignore"):
        assert torch.compile(scaled, backend="eager", fullgraph=True)(torch.ones(())) == 1


def test_only_an_nvcc_that_went_unused_is_worth_a_warning(probe, monkeypatch):
    del backends.DEVICE_TYPES["cuda"]
    assert choose_backend(None, GOOD) == "triton"
    monkeypatch.setattr(extension, "NVCC_PROBLEM", "nvcc 11.5 is too old")
    with pytest.warns(RuntimeWarning, match="too old"):
        assert choose_backend(None, OLD) == "triton"
    with pytest.raises(ValueError, match=r"not available.*too old"):
        choose_backend("cuda", GOOD)
    probe.assert_not_called()


def test_rocm_gets_triton_quietly_and_captures_without_nvidias_driver(probe, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(captured_tensors, "_libraries", Mock(side_effect=OSError("libcuda.so.1")))
    monkeypatch.setattr(captured_tensors, "_held_for_good", held := {})
    assert choose_backend(None, GOOD) == "triton" and not probe.called
    captured_tensors.hold_for_capture(1, [tensor := torch.ones(1)])
    assert list(held) == [id(tensor)]


def test_doctor_says_what_each_gpu_gets_and_why(probe, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(report, "checks_of", lambda *_: [])
    with pytest.warns(RuntimeWarning):
        _, good, old = report.examine()["devices"]
    assert [result["backend"] for result in good["backends"]] == ["cuda", "triton"]
    assert [result["backend"] for result in old["backends"]] == [old["default"]] == ["triton"]
    assert NO_IMAGE in old["reason"] and old["hardware"] == "Tesla V100, sm_70, 16 GiB"


@has_cuda_build
@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine on which CUDA does not work")
def test_the_real_probe_says_what_is_wrong(two_gpus):
    with pytest.warns(RuntimeWarning, match=r'built with nvcc \d.*fail with "\w'):
        assert choose_backend(None, GOOD) == "triton"


@has_cuda_build
@pytest.mark.gpu
def test_a_gpu_that_fails_its_probe_still_trains(monkeypatch):
    assert backends.cuda_obstacle(0) == ""
    monkeypatch.setattr(extension, "probe_gpu", lambda index: NO_IMAGE)
    monkeypatch.setitem(extension.EDGE_SORTERS, "cuda", object())
    monkeypatch.setitem(backends.KERNELS, "cuda", None)
    monkeypatch.setattr(backends, "_obstacles", {})
    monkeypatch.setattr(backends, "_defaults", {})
    with pytest.warns(RuntimeWarning, match=NO_IMAGE):
        history = ff.train(model="fagcn", device="cuda:0", epochs=10, dropout=0.0).runs[0].history
    assert history[-1].train_loss < history[0].train_loss

"""The estimate counts the weights and a mini-batch, and what cannot fit is refused before it is allocated."""

import errno
import os
from dataclasses import replace

import pytest
import torch
from scipy import sparse

import fastfagcn as ff
from fastfagcn.data import load_dataset
from fastfagcn.data.generate import heterophilous_dataset
from fastfagcn.training import memory, request
from fastfagcn.training.models import BUILT_IN
from fastfagcn.training.runs.tensor_files import load_tensors, save_tensors
from tests.data.test_atomic import files_of_at_most


@pytest.fixture
def memory_of(monkeypatch):
    return lambda size: monkeypatch.setattr(memory, "device_memory", lambda device: size)


@pytest.mark.parametrize("model", BUILT_IN)
def test_the_estimate_covers_the_weights_and_the_optimizers_state(model, tmp_path):
    data, options = heterophilous_dataset(20), {"model": model, "hidden": 256, "layers": 3}
    ff.train(data, epochs=1, out=tmp_path, **options)
    state = (tmp_path / "run-0" / "checkpoint.safetensors").stat().st_size
    assert state < ff.info(data, **options)["training_bytes"] < 2 * state + (1 << 20)


@pytest.mark.parametrize("batch_size", [None, 10])
def test_too_many_columns_are_refused_before_they_are_scaled(small, memory_of, monkeypatch, batch_size):
    memory_of(16 << 30)
    monkeypatch.setattr(request, "fit_scaling", pytest.fail)
    wide = replace(small, name="wide", x=sparse.eye_array(120, 10**9, format="csr", dtype="f"))
    with pytest.raises(MemoryError, match=r"wide, .* 1,000,000,000 features.*the weights alone"):
        ff.train(wide, model="fagcn", scaling="columns", hidden=1, batch_size=batch_size)


def test_a_batch_is_measured_and_the_graph_is_not_counted(memory_of, tmp_path):
    data, options = (
        heterophilous_dataset(2000),
        {"model": "fagcn", "hidden": 256, "epochs": 1, "device": "cpu"},
    )
    memory_of(ff.info(data, **options)["training_bytes"] // 5)
    ff.train(data, batch_size=100, fanout=(1, 1), **options)
    with pytest.raises(MemoryError, match=r"--hidden 256 and --layers 2.*smaller --batch-size") as caught:
        ff.train(data, batch_size=1000, fanout=(-1, -1), out=tmp_path, **options)
    assert str(caught.value).count("out of memory") == 1 and not (tmp_path / "run.json").exists()


def test_ranks_divide_the_graph_but_each_has_the_weights(memory_of, monkeypatch):
    data, cpu = heterophilous_dataset(2000), torch.device("cpu")
    memory_of(memory.estimate_memory(data, ff.Settings()) // 4)
    monkeypatch.setenv("WORLD_SIZE", "8")
    memory.refuse_if_too_large(data, ff.Settings(), cpu)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")  # They now share one machine's memory.
    with pytest.raises(MemoryError, match="more ranks"):
        memory.refuse_if_too_large(data, ff.Settings(), cpu)


def test_weights_are_written_like_any_other_file(tmp_path):
    path, tied = tmp_path / "model.safetensors", torch.arange(1000.0)
    save_tensors(path, {"a": tied, "b": tied, "c": tied[5:9]}, {})
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    with pytest.raises(OSError, match=os.strerror(errno.EFBIG)) as caught, files_of_at_most(2000):
        save_tensors(path, {"a": tied}, {})
    assert caught.value.filename == str(path) and load_tensors(path)[0]["c"].tolist() == [5, 6, 7, 8]


def test_the_estimate_covers_the_reading_of_a_file_whose_graph_is_small(tmp_path):
    rows = (f"{k % 10},{k % 7},{'a remark ' * 100}" for k in range(2000))
    (path := tmp_path / "edges.csv").write_text("\n".join(["source,target,remark", *rows]))
    assert (
        ff.info(path)["training_bytes"]
        > 3 * path.stat().st_size
        > 5 * ff.info(load_dataset(path))["training_bytes"]
    )

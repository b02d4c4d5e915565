import copy
import functools
import os
import pickle
import subprocess
import sys

import pytest
import torch
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.nn import FAConv as PyGFAConv

import fastfagcn as ff
from tests.fa_conv_cases import WIDTH, Stack, assert_like_pyg, features, small_case, twins
from tests.graphs import random_edges
from tests.tolerance import assert_matches


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_training_script_follows_the_same_loss_curve(device, dtype):
    edge_index, nodes = random_edges(200, 1500)
    edge_index, x = edge_index.to(device), features(nodes, WIDTH, dtype=dtype, device=device).detach()
    labels, curves = x[:, :3].argmax(1), []
    for switch in (ff.accelerate, lambda model: model):
        torch.manual_seed(1)
        model = Stack(PyGFAConv, eps=0.3).to(device, dtype)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
        assert switch(model) is model
        losses = []
        for _ in range(50):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x, edge_index), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        curves.append(torch.stack(losses))
    assert curves[0][-1] < 0.7 * curves[0][0]
    assert_matches(*curves)


def test_layers_keep_their_identity_options_and_hooks():
    conv, case, calls = twins(eps=0.4, flow="target_to_source", decomposed_layers=2)[1], small_case(), []
    conv.register_forward_hook(lambda *_: calls.append(1))
    model = torch.nn.ModuleDict({"first": conv, "nested": torch.nn.ModuleList([conv])}).eval()
    parameters, state = list(model.parameters()), torch.get_rng_state()
    ff.accelerate(ff.accelerate(model))
    assert torch.equal(state, torch.get_rng_state())
    assert model["first"] is model["nested"][0] is conv and type(conv) is ff.FAConv and not conv.training
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert conv.which_path(case[0]).fused
    assert_like_pyg((conv, twins(eps=0.4, flow="target_to_source")[1]), *case)
    assert calls == [1]


def test_a_lone_layer_that_is_lazy_cached_or_was_explained():
    case = small_case(torch.float32)
    assert ff.accelerate(PyGFAConv(-1))(*case).shape == case[0].shape
    conv = PyGFAConv(WIDTH, cached=True)
    set_masks(conv, torch.ones(30), case[2])
    clear_masks(conv)
    expected = conv(*case)
    assert ff.accelerate(conv).which_path(case[0]).fused
    for layer in (conv, copy.deepcopy(conv), pickle.loads(pickle.dumps(conv))):
        assert_matches(layer(*case), expected)
    set_masks(conv, torch.zeros(30), case[2], apply_sigmoid=False)
    assert_matches(conv(*case), expected.new_tensor(0.1) * case[1] + own_messages(conv, *case))


def test_a_layer_whose_forward_is_wrapped_is_left_alone_with_a_warning():
    conv = PyGFAConv(WIDTH)
    conv.forward = functools.partial(conv.forward)
    with pytest.warns(UserWarning, match="forward has been replaced"):
        assert type(ff.accelerate(conv)) is PyGFAConv


def own_messages(conv, x, _, edge_index):
    """What the self loops contribute."""
    degrees = edge_index[1, edge_index[0] != edge_index[1]].bincount(minlength=len(x)) + 1
    return (conv.att_l(x) + conv.att_r(x)).tanh() * x / degrees.unsqueeze(1)


class Custom(PyGFAConv):
    pass


def test_a_subclass_keeps_its_class_and_is_rewritten():
    model, (edge_index, nodes), found = Custom(WIDTH).double(), random_edges(60, 900), []
    x = features(nodes, WIDTH)
    expected = model(x, x, edge_index)
    assert type(ff.accelerate(model, report=found.append)) is Custom
    assert_matches(model(x, x, edge_index), expected)
    assert found[-1].converted and "gated_aggregate" in found[-1].reason
    with pytest.raises(TypeError, match="model must be"):
        ff.accelerate([model])


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_distributed_data_parallel(tmp_path, pytestconfig):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "tests.nn.ddp_ranks", tmp_path / "store"]
    assert subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, timeout=240).returncode == 0

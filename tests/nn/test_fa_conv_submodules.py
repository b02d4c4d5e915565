"""Whatever a tool does to the layer's submodules gives PyG's answer."""

import pytest
import torch
from torch.nn import functional
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize, prune
from torch_geometric.nn import FAConv as PyGFAConv
from torch_geometric.nn import Linear, SumAggregation

from fastfagcn.nn.pyg.fusing import stock_methods
from tests.fa_conv_cases import WIDTH, assert_like_pyg, assert_unfused, results, small_case, twins


def negated(function):
    return lambda *args, **kwargs: -function(*args, **kwargs)


def doubled_gradients(_, gradients, *others):
    return tuple(None if gradient is None else 2 * gradient for gradient in gradients)


def offload(module):
    """As Hugging Face's accelerate does: the weight is on the meta device except during the call."""
    stored, forward = module.weight.detach(), module.forward
    module.weight = placeholder = torch.nn.Parameter(stored.to("meta"), requires_grad=False)

    def loading_forward(x):
        module.weight = torch.nn.Parameter(stored, requires_grad=False)
        out = forward(x)
        module.weight = placeholder
        return out

    module.forward = loading_forward


def shard(module):
    """As ZeRO does: the weight is empty until a hook gathers it."""
    stored, weight = module.weight.detach(), module.weight.requires_grad_(False)
    weight.data = stored.new_empty(0)
    module.register_forward_pre_hook(lambda *_: setattr(weight, "data", stored))


class Quantised(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is functional.linear:
            x, weight, _ = args
            return x @ (4 * weight.as_subclass(torch.Tensor)).round().t() / 4
        return super().__torch_function__(function, types, args, kwargs)


def quantise(module):
    module.weight = torch.nn.Parameter(module.weight.detach().as_subclass(Quantised), requires_grad=False)


ANY_MODULE = {
    "assigned forward": lambda module: setattr(module, "forward", negated(module.forward)),
    "hook": lambda module: module.register_forward_hook(lambda _, inputs, output: -output),
    "pre-hook": lambda module: module.register_forward_pre_hook(lambda _, args: (-args[0], *args[1:])),
    "backward hook": lambda module: module.register_full_backward_hook(doubled_gradients),
    "backward pre-hook": lambda module: module.register_full_backward_pre_hook(doubled_gradients),
}
SCORERS_ONLY = {
    "parametrised": lambda module: parametrize.register_parametrization(module, "weight", torch.nn.Tanh()),
    "pruned": lambda module: prune.l1_unstructured(module, "weight", 0.5),
    "bias": lambda module: setattr(module, "bias", torch.nn.Parameter(torch.ones(1).double())),
    "compiled": lambda module: module.compile(backend="eager"),
    "offloaded": offload,
    "sharded": shard,
    "tensor subclass": quantise,
}
CHANGES = ANY_MODULE | SCORERS_ONLY


@pytest.mark.parametrize(
    ("name", "change"),
    [(name, change) for name in ("att_l", "att_r") for change in CHANGES]
    + [("aggr_module", change) for change in ANY_MODULE],
)
def test_a_changed_submodule_is_called(name, change):
    layers = twins()
    for conv in layers:
        CHANGES[change](getattr(conv, name))
    assert_unfused(layers[0], name)
    assert_like_pyg(layers, *small_case())


@pytest.mark.parametrize(
    "replace",
    [
        lambda _: torch.nn.Sequential(torch.nn.Linear(WIDTH, 1)).double(),
        lambda scorer: torch.compile(scorer, backend="eager"),
    ],
)
def test_a_replaced_scorer_is_called(replace):
    layers = twins()
    for conv in layers:
        torch.manual_seed(2)
        conv.att_l = replace(conv.att_l)
    assert_unfused(layers[0], "att_l")
    assert_like_pyg(layers, *small_case())


@pytest.mark.parametrize(
    ("cls", "method"),
    [
        (Linear, "forward"),
        (Linear, "__call__"),
        (SumAggregation, "forward"),
        (SumAggregation, "reduce"),
        (SumAggregation, "__call__"),
        (PyGFAConv, "message"),
        (PyGFAConv, "update"),
    ],
)
def test_a_patched_class_is_followed_until_the_patch_is_undone(cls, method):
    layers, case = twins(), small_case()
    before = layers[0](*case)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cls, method, negated(getattr(cls, method)))
        assert stock_methods(cls, [method]) == {method: None}  # so a patch made before the import counts too
        assert not torch.allclose(layers[0](*case), before)
        assert_like_pyg(layers, *case)
    assert layers[0].which_path(case[0]).fused


@pytest.mark.parametrize(
    ("register", "hook"),
    [
        (torch_module.register_module_forward_hook, lambda _, inputs, output: -output),
        (torch_module.register_module_forward_pre_hook, lambda _, inputs: -inputs[0]),
        (torch_module.register_module_full_backward_pre_hook, doubled_gradients),
    ],
)
def test_global_hooks_reach_the_submodules(register, hook):
    layers, case = twins(), small_case()
    before = results(layers[0], *case)
    with register(lambda module, *args: hook(module, *args) if isinstance(module, Linear) else None):
        assert not all(map(torch.allclose, results(layers[0], *case), before))
        assert_like_pyg(layers, *case)
    assert layers[0].which_path(case[0]).fused


def test_weights_that_are_plain_attributes_stay_fused():
    """DataParallel's replicas and FSDP hold them so."""
    layers, case = twins(), small_case()
    for conv in layers:
        weight = 2 * conv.att_l.weight.detach()
        del conv.att_l.weight
        conv.att_l.weight = weight
    assert layers[0].which_path(case[0]).fused
    assert_like_pyg(layers, *case)

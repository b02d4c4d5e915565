"""What we assume about each private name of torch and PyG, and that `_compat.py` alone uses any."""

import ast
import os
import re
import subprocess
import sys
import weakref
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch_geometric.nn as pyg
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.func import debug_unwrap, grad, vmap
from torch.nn.modules import module as torch_module
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric.explain import GNNExplainer
from torch_geometric.typing import WITH_TORCH_SPARSE, SparseTensor

from fastfagcn import _compat
from tests.torchscript import jit_trace, needs_torchscript

PACKAGE = Path(_compat.__file__).parent
EDGES = torch.tensor([[0, 1], [1, 2]])


class Probe(torch.nn.Module):
    """Records what `ask` answers during each call."""

    def __init__(self, ask):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        answers = []
        self.record, self.answers = lambda: answers.append(ask(self)), lambda: answers

    def forward(self, x):
        self.record()
        return (x * self.weight).sum()


def in_dual_level(function, x):
    with forward_ad.dual_level():
        function(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lambda probe, x: probe(x), False),
        (lambda probe, x: torch.export.export(probe, (x,), strict=False), False),
        (lambda probe, x: grad(probe)(x), True),
        (lambda probe, x: vmap(probe)(x), True),
        (in_dual_level, True),
        pytest.param(lambda probe, x: jit_trace(probe, x, check_trace=False), True, marks=needs_torchscript),
        (lambda probe, x: torch.onnx.export(probe.eval(), (x,), dynamo=True, verbose=False), True),
    ],
    ids=["eager", "export", "grad", "vmap", "forward AD", "jit.trace", "ONNX"],
)
def test_in_transform(run, expected):
    probe = Probe(lambda _: _compat.in_transform())
    run(probe, torch.ones(2))
    assert set(probe.answers()) == {expected} and not _compat.in_transform()


@pytest.mark.parametrize("strict", [False, True])
def test_is_exporting(strict):
    class Flagged(torch.nn.Module):
        def forward(self, x):
            return x + _compat.is_exporting()

    zero = torch.zeros(())
    assert torch.export.export(Flagged(), (zero,), strict=strict).module()(zero) == 1
    assert Flagged()(zero) == torch.compile(Flagged(), backend="eager", fullgraph=True)(zero) == 0


def test_outside_transforms():
    def is_wrapped(_):
        inside = torch.ones(1)
        with _compat.outside_transforms():
            outside = torch.ones(1)
        return [debug_unwrap(tensor) is not tensor for tensor in (inside, outside)]

    probe = Probe(is_wrapped)
    grad(probe)(torch.ones(2))
    assert probe.answers() == [[True, False]]


def test_apply_outside_transforms():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: 3 * grad)

    x = torch.ones((), requires_grad=True)
    out = _compat.apply_outside_transforms(Double)(x)
    assert out == 2 and torch.autograd.grad(out, x)[0] == 3


def test_count_dispatch_modes():
    assert _compat.count_dispatch_modes() == 0
    for mode in (FlopCounterMode(display=False), FakeTensorMode()):
        with mode:
            assert _compat.count_dispatch_modes() == 1


def test_is_batch_of_gradients():
    x, seen = torch.ones(2, requires_grad=True), []
    y = 2 * x
    y.register_hook(lambda gradient: seen.append(_compat.is_batch_of_gradients(gradient)))
    torch.autograd.grad(y, x, torch.ones(2), retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [False, True]


def test_is_zero_without_memory():
    x = torch.ones(2, requires_grad=True)
    (gradient,) = torch.autograd.grad(x.sgn().sum(), x)
    assert _compat.is_zero_without_memory(gradient) and gradient.data_ptr() == 0
    assert not _compat.is_zero_without_memory(torch.zeros(2))


@pytest.mark.gpu
def test_raw_stream():
    stream = torch.cuda.Stream()
    assert _compat.raw_stream(stream.device_index) == 0
    with torch.cuda.stream(stream):
        assert _compat.raw_stream(stream.device_index) == stream.cuda_stream


def test_unchecked_adam_does_not_ask_for_a_gpu(monkeypatch):
    weight = torch.nn.Parameter(torch.ones(()))
    adam, weight.grad = _compat.UncheckedAdam([weight], lr=0.25, fused=True), torch.ones(())
    with monkeypatch.context() as patches:
        patches.setattr(torch.accelerator, "current_accelerator", lambda **_: pytest.fail("asked for a GPU"))
        patches.setattr(torch.backends.cuda, "is_built", lambda: pytest.fail("asked for CUDA"))
        adam.step()
    assert weight.item() == pytest.approx(0.75)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_linear():
    x, weight = torch.randn(5, 3), torch.randn(4, 3)
    torch.testing.assert_close(_compat.onednn_linear(x, weight), x @ weight.T)


def test_count_writes():
    tensor = torch.ones(2)
    before = _compat.count_writes(tensor)
    tensor[:1].zero_()
    assert _compat.count_writes(tensor) > before
    with torch.inference_mode():
        assert _compat.count_writes(torch.ones(2).zero_()) == 0


def test_stored_coo_entries():
    indices, values = torch.tensor([[1, 0, 1], [0, 1, 0]]), torch.tensor([1.0, 2.0, 3.0])
    matrix = torch.sparse_coo_tensor(indices, values, check_invariants=True)
    assert all(map(torch.equal, _compat.stored_coo_entries(matrix), (indices, values)))


def test_tracing_tensors():
    probe = Probe(lambda module: type(module.weight))
    torch.export.export(probe, (torch.ones(2),), strict=False)
    assert probe.answers() and set(probe.answers()) <= set(_compat.TRACING_TENSORS)


def test_submodules_and_parameters():
    layer = pyg.FAConv(2)
    assert getattr(layer, _compat.SUBMODULES) == dict(layer.named_children())
    parameters = getattr(layer.att_l, _compat.PARAMETERS)
    assert parameters["weight"] is layer.att_l.weight and parameters["bias"] is None


def hook_registrars(owner, prefix):
    """Every public way to hook a call, so that a new one cannot go unnoticed."""
    names = [name for name in dir(owner) if re.fullmatch(prefix + r"\w*(forward|backward)\w*_hook", name)]
    assert names
    # The deprecated backward hook shares the full one's table, and forbids its use for good.
    return [name for name in names if name != prefix + "backward_hook"]


@pytest.mark.parametrize("register", hook_registrars(torch_module, "register_module_"))
def test_global_call_hooks(register, monkeypatch):
    monkeypatch.setattr(torch_module, "_global_is_full_backward_hook", None)
    with getattr(torch_module, register)(print):
        assert any(_compat.GLOBAL_CALL_HOOKS)
    assert not any(_compat.GLOBAL_CALL_HOOKS)


def any_is_set(owner, attributes):
    return any(getattr(owner, attribute) for attribute in attributes)


@pytest.mark.parametrize("register", hook_registrars(torch.nn.Module, "register_"))
def test_call_wrappers(register):
    module, attributes = pyg.Linear(2, 1), (_compat.FORWARD_PRE_HOOKS, *_compat.CALL_WRAPPERS)
    with getattr(module, register)(print):
        assert any_is_set(module, attributes)
    assert not any_is_set(module, attributes)
    module.compile(backend="eager")
    assert any_is_set(module, attributes)


def test_a_lazy_linear_has_one_pre_hook_until_its_weight_is_made():
    module = pyg.Linear(-1, 1)
    assert len(getattr(module, _compat.FORWARD_PRE_HOOKS)) == 1
    module.initialize_parameters(module, (torch.ones(3, 2),))
    assert module.weight.shape == (1, 2) and not getattr(module, _compat.FORWARD_PRE_HOOKS)


@pytest.mark.parametrize(
    "register", sorted(set(hook_registrars(pyg.FAConv, "register_")) - set(dir(torch.nn.Module)))
)
def test_message_passing_hooks(register):
    layer = pyg.FAConv(2)
    with getattr(layer, register)(print):
        assert any_is_set(layer, _compat.MESSAGE_PASSING_HOOKS)
    assert not any_is_set(layer, _compat.MESSAGE_PASSING_HOOKS)


def test_cached_tensor():
    layer, x = pyg.FAConv(2, cached=True), torch.ones(3, 2)
    layer(x, x, EDGES)
    index, weights = getattr(layer, _compat.CACHED_TENSOR)
    assert index.tolist() == [[0, 1, 0, 1, 2], [1, 2, 0, 1, 2]]
    assert weights.tolist() == pytest.approx([0.5**0.5, 0.5, 1, 0.5, 0.5])
    layer.reset_parameters()
    assert getattr(layer, _compat.CACHED_TENSOR) is getattr(layer, _compat.CACHED_SPARSE_TENSOR) is None


@pytest.mark.skipif(not WITH_TORCH_SPARSE, reason="needs torch-sparse")
def test_cached_sparse_tensor():
    layer, x = pyg.FAConv(2, cached=True), torch.ones(3, 2)
    layer(x, x, SparseTensor.from_edge_index(EDGES, sparse_sizes=(3, 3)))
    assert getattr(layer, _compat.CACHED_SPARSE_TENSOR).nnz() == 5


def test_assume_decides_a_branch_on_a_size_that_depends_on_the_data():
    class Found(torch.nn.Module):
        def forward(self, x):
            found = x.nonzero()
            _compat.assume(found.shape[0] > 0)
            return x if found.numel() == 0 else found

    assert torch.export.export(Found(), (torch.ones(3),)).module()(torch.eye(3)[1]).tolist() == [[1]]


def test_constant_while_compiling():
    @_compat.constant_while_compiling
    def untraceable():
        return os.getpid()

    compiled = torch.compile(lambda x: x * untraceable(), backend="eager", fullgraph=True)
    assert compiled(torch.tensor(1)) == os.getpid()


def test_take_attention():
    layer, score = pyg.FAConv(2), torch.ones(3, 1)
    layer.message(torch.ones(3, 2), score, score, torch.ones(3))
    torch.testing.assert_close(_compat.take_attention(layer), torch.full((3,), 2.0).tanh())
    assert _compat.take_attention(layer) is None


class General(_compat.GeneralPropagate, pyg.FAConv):
    propagate = pyg.MessagePassing.propagate


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_general_propagate_gives_the_result_of_the_generated_one(flow):
    general, generated, x = General(2, flow=flow), pyg.FAConv(2, flow=flow), torch.randn(3, 2)
    general.load_state_dict(generated.state_dict())
    assert General.propagate is pyg.MessagePassing.propagate is not pyg.FAConv.propagate
    torch.testing.assert_close(general(x, x, EDGES), generated(x, x, EDGES))


class GeneralGAT(_compat.GeneralPropagate, pyg.GATConv):
    propagate = pyg.MessagePassing.propagate


def test_edge_updater_heeds_size_and_shows_hooks_what_the_generated_one_does():
    layers, x, outs, seen = (GeneralGAT(2, 2), pyg.GATConv(2, 2)), torch.randn(2, 2), [], []
    layers[0].load_state_dict(layers[1].state_dict())
    for layer in layers:
        layer.register_edge_update_forward_pre_hook(
            lambda _, call: (*call[:2], call[2] | {"alpha_j": -call[2]["alpha_j"]})
        )
        layer.register_edge_update_forward_hook(lambda _, call, out: seen.append(set(call[2])) or 2 * out)
        outs.append(layer((x, None), EDGES, size=(2, 3)))
    torch.testing.assert_close(*outs)
    assert seen[0] == seen[1]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_is_checkpointed(use_reentrant):
    probe = Probe(lambda _: _compat.is_checkpointed())
    checkpoint(probe, torch.ones(2, requires_grad=True), use_reentrant=use_reentrant).backward()
    assert probe.answers() == [not use_reentrant, True] and not _compat.is_checkpointed()


def test_innermost_function_mode():
    with TorchFunctionMode(), TorchFunctionMode() as inner:
        assert _compat.innermost_function_mode() is inner
    assert _compat.innermost_function_mode() is None


def test_tracer_options_are_taken_back():
    restore = _compat.tracer_options(recompile_limit=77)()
    assert torch._dynamo.config.recompile_limit == 77
    restore()
    assert torch._dynamo.config.recompile_limit != 77


def test_never_start_a_trace_in():
    def sine(x):
        return x.sin()

    graphs = []
    _compat.never_start_a_trace_in(sine)
    torch.compile(sine, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(2))
    assert not graphs


def test_is_untraceable_code():
    with pytest.raises(Exception) as caught:
        torch.compile(lambda x: print(x.sin()), backend="eager", fullgraph=True)(torch.ones(2))
    assert _compat.is_untraceable_code(caught.value) and not _compat.is_untraceable_code(ValueError())


def test_names_of_traced_checkpoints_and_functions():
    class Double(torch.autograd.Function):
        forward, backward = staticmethod(lambda _, x: 2 * x), staticmethod(lambda _, slope: 2 * slope)

    def note_names(graph, _):
        names.update(getattr(node.target, "__name__", "") for node in graph.graph.nodes)
        return graph

    def both(x):
        return checkpoint(torch.nn.functional.silu, Double.apply(x), use_reentrant=False)

    names = set()
    torch.compile(both, backend=note_names, fullgraph=True)(torch.ones(2, requires_grad=True))
    assert {_compat.TRACED_CHECKPOINT, _compat.TRACED_FUNCTION} <= names
    assert hasattr(torch.nn.Module, _compat.REPLICATE)


def test_importing_compat_leaves_pyg_unloaded():
    code = "import sys, fastfagcn._compat; sys.exit('torch_geometric' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=PACKAGE.parent, timeout=120).returncode == 0


def private(names):
    return {name for name in names if re.fullmatch(r"_[A-Za-z]\w*", name)}


def is_attribute_of_self(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"


def test_no_other_module_uses_a_private_name():
    samples = (torch.ones(1), pyg.FAConv(2), pyg.Linear(-1, 1), GNNExplainer())
    theirs = {name for sample in samples for name in dir(sample)}
    named_tuple_methods = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
    ours, reached, spelled, uninherited = {"_compat", "_native", *named_tuple_methods}, set(), set(), set()
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "_compat.py"}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef) and not node.bases:  # so every attribute of `self` is its own
                uninherited.update(child for child in ast.walk(node) if is_attribute_of_self(child))
            elif isinstance(node, ast.Attribute):
                if node not in uninherited:
                    reached.add(node.attr)
                if is_attribute_of_self(node) and isinstance(node.ctx, ast.Store):
                    ours.add(node.attr)
            elif isinstance(node, ast.alias):
                reached.update(node.name.split("."))
            elif isinstance(node, ast.ImportFrom):
                reached.update(node.module.split("."))
            elif isinstance(node, (ast.Call, ast.Compare, ast.Subscript, ast.Tuple)):  # as in getattr or vars
                children = ast.iter_child_nodes(node)
                spelled.update(str(child.value) for child in children if isinstance(child, ast.Constant))
            elif isinstance(node, ast.ClassDef):  # a method may override a private one
                spelled.update(item.name for item in node.body if isinstance(item, ast.FunctionDef))
            elif isinstance(node, ast.FunctionDef):
                ours.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                ours.add(node.id)
    assert not private(reached - ours), "the package does not define these"
    assert not private((reached | spelled) & theirs), "torch or PyG defines these"


@pytest.mark.parametrize("retain_graph", [False, True])
def test_a_backward_pass_can_release_its_saved_tensors(retain_graph):
    still_alive = []

    class Saves(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(kept := x + 1)
            ctx.storage = weakref.ref(kept.untyped_storage())
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            _compat.release_saved_tensors(ctx)
            still_alive.append(ctx.storage() is not None)
            return grad

    Saves.apply(torch.ones((), requires_grad=True)).backward(retain_graph=retain_graph)
    assert still_alive == [retain_graph]


def test_a_named_tuple_is_replaced_inside_a_compiled_function():
    class Pair(NamedTuple):
        left: torch.Tensor
        right: torch.Tensor

    def doubled(x):
        return _compat.replaced(Pair(x, x), left=2 * x)

    left, right = torch.compile(doubled, backend="eager", fullgraph=True)(torch.ones(1))
    assert (left.item(), right.item()) == (2, 1)

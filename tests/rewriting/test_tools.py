"""An accelerated model works with the tools that it worked with before, and says what was done to it."""

import copy
import io
import pickle
import threading
import warnings

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Data
from torch_geometric.explain import Explainer, GNNExplainer

import fastfagcn as ff
from bench.user_models import MODELS
from fastfagcn.rewriting import sums, tracer
from fastfagcn.rewriting.backend import Rewritten, backend
from tests.rewriting.harness import (
    NODES,
    WIDTH,
    Written,
    accelerated,
    assert_same_outcome,
    compare,
    example,
    is_wholly_fused,
    kernels_in,
    total,
)
from tests.torchscript import needs_torchscript


class Sage(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.first, self.second = pyg.SAGEConv(width, WIDTH), pyg.GraphConv(width, 3)
        self.double()

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


class Autoencoder(Sage):
    def encode(self, x, edge_index):
        for _ in range(2):
            x = self.first(x, edge_index)
        return x

    def decode(self, z, pairs):
        return (z[pairs[0]] * z[pairs[1]]).sum(-1)


def is_on_the_kernels(out):
    """Whether the backward pass of `out` has one of our Functions."""
    nodes, seen = [out.grad_fn], set()
    for node in nodes:
        nodes += [after for after, _ in node.next_functions if after is not None and after not in seen]
        seen.update(nodes)
    return any(type(node).__name__.startswith(("Spmm", "EdgeDot", "GatedAgg", "FaAgg")) for node in seen)


@pytest.fixture
def traces(monkeypatch):
    made, rewrite = [], Rewritten.__init__
    monkeypatch.setattr(Rewritten, "__init__", lambda *given: made.append(1) or rewrite(*given))
    return made


@pytest.mark.parametrize("name", MODELS)
def test_the_twelve_models(name):
    found = compare(MODELS[name](WIDTH, 16, 3, 0.0).double(), *example(nodes=200, edges=900))
    assert kernels_in(found) and not [finding for finding in found if "row for each edge" in finding.reason]


@pytest.mark.parametrize("name", ["gate in message", "TransformerConv", "link decoder", "polynomial"])
def test_nothing_as_large_as_edges_times_width_is_allocated(name):
    model, (x, edge_index) = ff.accelerate(MODELS[name](WIDTH, 64, 3, 0.5).double()), example(100, 20_000)
    model(x, edge_index)
    with torch.profiler.profile(profile_memory=True) as profile:
        model(x, edge_index).sum().backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 20_000 * 64 * 8 / 4


def test_the_report_names_the_users_lines():
    def body(m, x, j, i):
        summed = total(x[j], i)
        return summed + torch.zeros_like(x).scatter_reduce(0, i[:, None].expand(-1, WIDTH), x[j], "amax")

    fast, found = accelerated(Written(body))
    for _ in range(2):
        fast(*example())
    fused, left = found
    assert (
        fused.converted
        and "harness.py:" in fused.line
        and str(fused).endswith("the sum of rows runs as spmm")
    )
    assert not left.converted and left.line == f"{__file__}:{body.__code__.co_firstlineno + 2}"
    assert "amax" in left.reason and left.layer is fast


@pytest.mark.parametrize(
    "body, why",
    [
        (lambda m, x, j, i: m.square(x), "no gather that is summed"),
        (lambda m, x, j, i: x[j].cumsum(0), "`cumsum` needs a row for each edge"),
        (lambda m, x, j, i: total(x[j[:9]], i[:9]), "under 512 rows"),
    ],
)
def test_the_user_is_told_once_if_nothing_is_fused(body, why):
    model = ff.accelerate(Written(body))
    with pytest.warns(UserWarning, match=f"(?s)fused nothing.*{why}") as caught:
        model(*example()), model(*example())
    assert [warning.filename for warning in caught] == [__file__]


def test_a_tiny_first_call_does_not_keep_large_ones_from_the_kernels():
    model = ff.accelerate(Sage())
    with pytest.warns(UserWarning, match="fused nothing"):
        assert not is_on_the_kernels(model(*example(10, 20))) and not is_on_the_kernels(
            model(*example(9, 20))
        )
    assert is_on_the_kernels(model(*example()))


def test_changing_sizes_are_traced_twice(traces):
    model = Sage()
    fast = accelerated(model)[0]
    for step in range(6):
        assert_same_outcome(fast, model, *example(NODES + step, 700 + 3 * step))
    assert len(traces) == 2


def test_a_model_that_never_repeats_stops_being_traced(traces):
    def body(m, x, j, i):
        m.kept = f"{m.kept}."
        return total(x[j], i) * len(m.kept)

    model, arguments = Written(body), example()
    fast, found = accelerated(model)
    for _ in range(20):
        assert_same_outcome(fast, model, *arguments)
    assert len(traces) == 16 and "runs as written" in found[-1].reason


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x, j, i: torch.stack([row.sin() for row in total(x[j], i)]),
        lambda m, x, j, i: total(x[j], i)[torch.tensor(m.kept)],
    ],
    ids=["loop", "list"],
)
def test_python_that_grows_with_the_graph_is_not_followed(body, monkeypatch):
    monkeypatch.setattr(tracer, "_MOST_EFFORT", 2000)
    model, arguments = Written(body), example()
    model.kept = [1, 2] * 600
    fast, found = accelerated(model)
    assert_same_outcome(fast, model, *arguments)
    assert "long Python loop or list" in found[-1].reason and "harness.py" in found[-1].line
    torch.compile(model, backend="eager", fullgraph=True)(*arguments)  # The user's compiler has no limit.


def test_numpy_on_constants_is_traced_and_its_other_calls_are_its_own():
    model = Written(lambda m, x, j, i: total(x[j] / np.sqrt(x.shape[1]) * m.kept, i) * np.log(2.0))
    model.kept = np.sqrt(3)
    assert kernels_in(compare(model.float(), *example(dtype=torch.float32))) == {"spmm"}

    fast, arguments = accelerated(Written(lambda m, x, j, i: total(x[j], i) * np.random.rand()))[0], example()
    np.random.seed(0)
    first, second = fast(*arguments), fast(*arguments)
    np.random.seed(0)
    torch.testing.assert_close(first / np.random.rand(), second / np.random.rand())


def test_a_gate_for_each_channel_is_fused_only_on_a_large_graph(monkeypatch):
    monkeypatch.setattr(sums, "FEWEST_WIDE_GATES", 30_000 * WIDTH)
    model = Written(lambda m, x, j, i: total((x[i] + x[j]).sigmoid() * x[j], i))
    fast, found = accelerated(model)
    for edges in (20_000, 20_000, 10_000):  # The second of these no longer waits for rows that will be made.
        assert_same_outcome(fast, model, *example(edges=edges))
    assert not kernels_in(found)
    assert_same_outcome(fast, model, *example(edges=40_000))
    assert kernels_in(found) == {"gated_aggregate"}


def test_many_models_of_one_class_are_all_fused():
    for width in range(2, 20):
        assert is_on_the_kernels(ff.accelerate(pyg.GraphConv(width, 2).double())(*example(width=width)))


def test_code_around_what_cannot_be_traced_is_fused(capsys):
    def body(m, x, j, i):
        h = total(x[j], i)
        print("mean", bool(h.mean() > -99))
        return (h[i] * h[j]).sum(1)

    found = compare(Written(body), *example())
    assert kernels_in(found) == {"spmm", "edge_dot"} and capsys.readouterr().out == "mean True\n" * 2
    assert any("traced in pieces" in finding.reason for finding in found)


def test_methods_and_submodules_that_are_called_directly():
    model, (x, edge_index) = Autoencoder(), example()
    fast, found = accelerated(model)
    scores = [version.decode(version.encode(x, edge_index), edge_index) for version in (fast, model)]
    torch.testing.assert_close(*scores)
    assert kernels_in(found) == {"spmm", "edge_dot"} and is_on_the_kernels(fast.first(x, edge_index))


def test_a_data_argument_and_lazy_parameters():
    class OnData(Sage):
        def forward(self, data):
            return super().forward(data.x, data.edge_index)

    model, data = ff.accelerate(OnData(-1)), Data(*example())
    torch.testing.assert_close(model(data), out := model(data))
    assert is_on_the_kernels(out)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, copy.copy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_accelerated_and_runs_on_its_own_state(duplicate):
    model, arguments = Sage(), example()
    fast = accelerated(model)[0]
    fast(*arguments)
    twin = duplicate(fast)
    assert type(twin) is Sage and twin.forward.__self__ is twin and twin.first.forward.__self__ is twin.first
    assert list(twin.state_dict()) == list(model.state_dict()) and repr(twin) == repr(model)
    assert_same_outcome(twin, model, *arguments)
    assert is_on_the_kernels(twin(*arguments))


def test_a_replica_runs_on_its_own_state():
    replica = ff.accelerate(Sage())._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica


def test_hooks_that_are_added_later_run():
    model, arguments, calls = ff.accelerate(Sage()), example(), []
    plain = model(*arguments)
    for register in (model.first.lin_l.register_forward_hook, model.first.register_message_forward_hook):
        handle = register(lambda _, __, out: calls.append(out.shape[0]) or 2 * out)
        assert not torch.allclose(model(*arguments), plain)
        handle.remove()
        torch.testing.assert_close(out := model(*arguments), plain)
        assert is_on_the_kernels(out)
    assert calls == [NODES, 700]
    model.first.register_full_backward_hook(lambda *_: calls.append("backward"))
    model(*arguments).sum().backward()
    assert calls[2:] == ["backward"]


def test_an_explainer_finds_the_same_mask():
    model, (x, edge_index), masks = Sage().float(), example(dtype=torch.float32), []
    config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    for version in (model, accelerated(model)[0]):
        torch.manual_seed(0)
        explainer = Explainer(version, GNNExplainer(epochs=3), "model", config, edge_mask_type="object")
        masks.append(explainer(x.detach(), edge_index, index=3).edge_mask)
    torch.testing.assert_close(*masks, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_before", [False, True])
def test_to_hetero(is_before):
    relations = [("a", "to", "b"), ("b", "to", "a"), ("a", "to", "a")]
    x, edge_index = example()
    arguments = {"a": x, "b": x.detach()[:40]}, dict.fromkeys(relations, edge_index % 40)
    model = pyg.to_hetero(Sage(), (["a", "b"], relations))
    fast = (
        pyg.to_hetero(ff.accelerate(Sage()), (["a", "b"], relations)) if is_before else accelerated(model)[0]
    )
    fast.load_state_dict(model.state_dict())
    assert_same_outcome(fast, model, *arguments)
    assert is_on_the_kernels(fast(*arguments)["b"])
    assert_same_outcome(copy.deepcopy(fast), model, *arguments)


@pytest.mark.parametrize("name", ["gate in message", "additive attention", "TransformerConv", "SAGEConv"])
def test_autocast(name):
    model, arguments = MODELS[name](WIDTH, 16, 3, 0.0), example(dtype=torch.float32)
    exact = model(*arguments)
    with torch.autocast("cpu", torch.bfloat16):
        got, wanted = accelerated(model)[0](*arguments), model(*arguments)
    assert got.dtype is wanted.dtype and (got - exact).norm() < 2 * (wanted - exact).norm()
    assert is_on_the_kernels(got)
    got.sum().backward()


def test_inference_mode_transforms_and_threads():
    model, (x, edge_index), outs = Sage(), example(), []
    fast, wanted = accelerated(model)[0], model(x, edge_index)
    with torch.inference_mode():
        outs.append(fast(x.clone(), edge_index.clone()))
    outs.append(torch.func.functional_call(fast, dict(model.named_parameters()), (x, edge_index)))
    outs.append(torch.func.jvp(lambda x: fast(x, edge_index), (x,), (x,))[0])
    threads = [threading.Thread(target=lambda: outs.append(fast(x, edge_index))) for _ in range(3)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    torch.testing.assert_close(outs, [wanted] * 6)


def test_the_users_own_compile_and_export():
    model, arguments = Sage(), example()
    fast, wanted = accelerated(model)[0], model(*arguments)
    fast(*arguments)
    torch.testing.assert_close(torch.compile(fast, fullgraph=True, backend="aot_eager")(*arguments), wanted)
    for is_strict in (False, True):
        program = torch.export.export(fast, arguments, strict=is_strict)
        torch.testing.assert_close(program.module()(*arguments), wanted)


@needs_torchscript
def test_torchscript():
    model, arguments = Sage(), example()
    fast, wanted = accelerated(model)[0], model(*arguments)
    with warnings.catch_warnings(action="ignore"):
        for version in (torch.jit.script(fast), torch.jit.trace(fast, arguments)):
            torch.jit.save(version, io.BytesIO())
            torch.testing.assert_close(version(*arguments), wanted)
    assert is_on_the_kernels(fast(*arguments))


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_the_backend_of_torch_compile(is_dynamic):
    torch.compiler.reset()
    model, found = MODELS["additive attention"](WIDTH, 16, 3, 0.0).double(), []
    fast = torch.compile(model, backend=backend, dynamic=is_dynamic, options={"report": found.append})
    assert_same_outcome(fast, model, *example())
    assert is_wholly_fused(found)


def test_dropout_keeps_its_distribution_and_follows_the_seed():
    def body(m, x, j, i):
        gates = F.dropout(m.pair_score(torch.cat([x[i], x[j]], 1)).tanh(), 0.25, m.training)
        return total(gates * x[j], i, len(x)), F.dropout(torch.ones_like(x), 0.25, m.training, inplace=True)

    (fast, found), arguments, outs = accelerated(Written(body)), example(500, 40_000), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        outs.append(fast(*arguments))
    (summed, mask), exact = outs[0], fast.eval()(*arguments)[0]
    assert torch.equal(summed, outs[1][0]) and not torch.equal(summed, outs[2][0])
    assert mask.unique().tolist() == [0, 1 / 0.75] and abs(mask.mean() - 1) < 0.03
    assert abs((summed * exact).sum() / exact.square().sum() - 1) < 0.03 and not torch.allclose(summed, exact)
    assert kernels_in(found) == {"fa_aggregate"} and any("dropout" in finding.reason for finding in found)


PRODUCTS = {
    "sparse.mm": torch.sparse.mm,
    "spmm": torch.spmm,
    "@": lambda a, b: a @ b,
    "method": torch.Tensor.mm,
}


class Sparse(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.product = PRODUCTS[product]

    def forward(self, x, matrix):
        return self.product(matrix, x.tanh())


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("product", PRODUCTS)
def test_sparse_products(product, layout):
    x, edge_index = example(edges=1500)
    matrix = torch.sparse_coo_tensor(
        edge_index % torch.tensor([[50], [60]]), torch.randn(1500).double(), (50, 60)
    )
    matrix = matrix if layout is torch.sparse_coo else matrix.to_sparse_csr()
    fast, found = accelerated(Sparse(product))
    for _ in range(4):  # through every route, with the same matrix holding other values
        (matrix._values() if matrix.is_sparse else matrix.values()).numpy()[:] += 1
        assert_same_outcome(fast, Sparse(product), x, matrix)
    assert kernels_in(found) == {"spmm"}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("product", ["sparse.mm", "@"])
def test_a_trained_sparse_matrix(product):
    def body(m, x, j, i):
        weights = m.score(x).squeeze(1)[j]
        return PRODUCTS[product](torch.sparse_coo_tensor(torch.stack([i, j]), weights, (NODES, NODES)), x)

    assert kernels_in(compare(Written(body), *example(edges=900))) == {"spmm"}

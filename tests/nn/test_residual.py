"""ResidualFAGCN, against its formula in dense float64."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import fastfagcn as ff
from fastfagcn.nn.directions import signed_edges
from fastfagcn.nn.node_inputs import embed_labels
from tests.graphs import AWKWARD
from tests.tolerance import assert_matches

EDGE_INDEX, NODES = AWKWARD["directed"]


def make(device="cpu", **options):
    model = ff.ResidualFAGCN(5, 8, 3, 2, dropout=0.0, **options).to(device, torch.float64)
    with torch.no_grad():
        for tensor in [*model.parameters(), *model.buffers()]:
            tensor.add_(0.3 * torch.rand_like(tensor))
    return model


def inputs(device="cpu"):
    return torch.randn(NODES, 5, dtype=torch.float64, device=device), torch.randint(
        -1, 3, (NODES,), device=device
    )


def by_formula(model, x, labels, weights):
    listed = x.new_zeros(NODES, NODES).index_put_(tuple(EDGE_INDEX.to(x.device)), weights, accumulate=True)
    adjacency = torch.maximum(listed, listed.T).fill_diagonal_(0)
    z = model.encoder(x) + model.degree_encoder((adjacency > 0).sum(1, keepdim=True).double().log1p())
    if labels is not None:
        z = z + model.label_rows[labels] * (labels >= 0)[:, None]
    for block in model.blocks:
        values, means = block.values(z), F.normalize(adjacency, p=1)
        if model.gate:
            means = means * torch.tanh(
                (values @ block.scaled_gate()[0])[:, None] + values @ block.scaled_gate()[1] + block.gate_bias
            )
        update = block.root(z) + means @ values
        row = int(labels is not None)
        mean, var = block.running_mean[row], block.running_var[row]
        if model.training:
            var, mean = torch.var_mean(update, 0, correction=0)
        z = z + ((update - mean) / (var + 1e-5).sqrt() * block.norm_weight + block.norm_bias).relu()
    return model.decoder(z)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("gate, label_input", [(True, True), (True, False), (False, True)])
def test_it_follows_its_formula(device, training, gate, label_input):
    model, (x, labels) = make(device, gate=gate, label_input=label_input).train(training), inputs(device)
    labels = labels if label_input else None
    weights = torch.randint(0, 4, EDGE_INDEX.shape[1:], device=device).double()
    outs = (
        model(x, model.prepare(EDGE_INDEX.to(device), NODES, weights), labels),
        by_formula(model, x, labels, weights),
    )
    assert_matches(*outs, torch.float32)  # The graph keeps its weights in float32.
    gradients = [torch.autograd.grad(out.square().sum(), list(model.parameters())) for out in outs]
    for got, wanted in zip(*gradients, strict=True):
        assert_matches(got, wanted, torch.float32)


class LargestResult(TorchDispatchMode):
    """The most values that the result of one op has had."""

    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        self.size = max(self.size, out.numel() if isinstance(out, torch.Tensor) else 0)
        return out


@pytest.mark.parametrize("nodes, classes", [(0, 3), (256, 3), (5000, 3), (5000, 2000)])
def test_the_labels_rows_have_a_repeatable_gradient_in_linear_memory(device, nodes, classes):
    labels = torch.randint(classes, (nodes,), device=device)
    labels[::3] = -1
    rows, upstream = (torch.randn(count, 8, device=device) for count in (classes, nodes))
    exact = rows.double().requires_grad_()
    wanted = exact[labels] * (labels >= 0)[:, None]
    with LargestResult() as largest:
        outs = [embed_labels(labels, rows.requires_grad_()) for _ in range(2)]
        first, second = (torch.autograd.grad(out, rows, upstream)[0] for out in outs)
    assert outs[0].equal(wanted.float()) and first.equal(second)
    assert_matches(first, torch.autograd.grad(wanted, exact, upstream.double())[0])
    assert largest.size <= (nodes + classes + 1) * 8


@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_directed_model_follows_its_formula_on_the_whole_graph_and_in_samples(device, is_weighted):
    model, (x, _) = make(device, directed=True).eval(), inputs(device)
    edge_index = EDGE_INDEX.to(device)
    weights = torch.randint(0, 4, EDGE_INDEX.shape[1:], device=device).double() if is_weighted else None
    listed = x.new_zeros(NODES, NODES)
    listed.index_put_(tuple(edge_index.flip(0)), x.new_ones(1) if weights is None else weights, is_weighted)
    listed = listed.fill_diagonal_(0) / listed[listed > 0].mean()
    counts = (listed > 0).sum(0) + (listed > 0).sum(1)
    z = model.encoder(x) + model.degree_encoder(counts[:, None].double().log1p())
    own = z + model.direction_encoder(torch.stack([listed.sum(1), listed.sum(0)], 1).log1p())
    for block in model.blocks:
        update, gate = block.root(own), block.scaled_gate()
        for values, adjacency in ((block.values(z), listed), (block.values_against(z), listed.T)):
            gates = torch.tanh((values @ gate[0])[:, None] + values @ gate[1] + block.gate_bias)
            update = update + (F.normalize(adjacency, p=1) * gates) @ values
        normed = (update - block.running_mean[0]) / (block.running_var[0] + 1e-5).sqrt()
        z = own = own + (normed * block.norm_weight + block.norm_bias).relu()
    wanted = model.decoder(z)

    edges, signed = (each.cpu() for each in signed_edges(edge_index, NODES, weights))
    sampler = ff.NeighborSampler(edges, NODES, signed, directed=True, normalize=False, rescale=True)
    batch = sampler.sample(torch.arange(NODES), [-1, -1]).to(device)
    gradients = torch.autograd.grad(wanted.square().sum(), list(model.parameters()))
    for out in (
        model(x, model.prepare(edge_index, NODES, weights) if is_weighted else edge_index),
        ff.SampledModel(model)(batch, x[batch.nodes]),
    ):
        assert_matches(out, wanted, torch.float32)
        for got, each in zip(
            torch.autograd.grad(out.square().sum(), list(model.parameters())), gradients, strict=True
        ):
            assert_matches(got, each, torch.float32)
    with pytest.raises(ValueError, match="other conventions"):
        model(x, make(device).prepare(edge_index, NODES))


def test_two_embeddings_do_not_disturb_each_other():
    model, (x, labels) = make(label_input=True).eval(), inputs()
    graph = model.prepare(EDGE_INDEX, NODES)
    h0 = model.embed(x, graph.incoming.offsets.diff(), labels)
    first = model.propagate(0, h0, h0, graph)
    model.embed(x, graph.incoming.offsets.diff())
    assert model.propagate(0, h0, h0, graph).equal(first)


def test_steps_with_and_without_labels_keep_their_own_statistics():
    model, (x, labels) = make(label_input=True), inputs()
    for shown, row in ((labels, 1), (None, 0), (torch.full_like(labels, -1), 0)):
        before = model.blocks[0].running_mean.clone()
        model(x, EDGE_INDEX, shown)
        assert (model.blocks[0].running_mean != before).any(1).tolist() == [row == 0, row == 1]


def test_settled_statistics_are_those_of_the_pass_and_leave_the_labelled_ones():
    model, (x, labels) = make(label_input=True).eval(), inputs()
    model.dropout, labelled = 0.5, model(x, EDGE_INDEX, labels)
    model.settle_statistics([lambda: model(x, EDGE_INDEX)])
    assert model(x, EDGE_INDEX, labels).equal(labelled) and (model.dropout, model.training) == (0.5, False)
    settled, model.dropout = model(x, EDGE_INDEX), 0.0
    # The running variance is the unbiased one, which differs by 1 / NODES.
    assert (settled - model.train()(x, EDGE_INDEX)).norm() < settled.norm() * 2 / NODES


def test_samples_and_layers_give_the_full_graphs_result_and_hide_the_seeds_labels():
    model, (x, labels) = make(label_input=True).eval(), inputs()
    sampler, seeds = ff.NeighborSampler(EDGE_INDEX, NODES, normalize="mean"), torch.arange(5)
    for shown in (labels, None):
        assert_matches(
            ff.layerwise_logits(model, x, sampler, labels=shown, batch_size=7), model(x, EDGE_INDEX, shown)
        )
    batch = sampler.sample(seeds, [-1, -1])
    sampled = ff.SampledModel(model)(batch, x[batch.nodes], labels[batch.nodes].clamp(min=0))
    assert_matches(sampled, model(x, EDGE_INDEX, labels.clamp(min=0).index_fill(0, seeds, -1))[seeds])


def test_a_batch_of_one_node_trains():
    model, (x, _) = make(), inputs()
    batch = ff.NeighborSampler(EDGE_INDEX, NODES, normalize="mean").sample(torch.tensor([0]), [2, 2])
    ff.SampledModel(model)(batch, x[batch.nodes]).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_the_coefficients_are_the_gates_of_the_first_layers_values():
    model, (x, _) = make().eval(), inputs()
    graph, block = model.prepare(EDGE_INDEX, NODES), model.blocks[0]
    sources, targets = block.values(model.embed(x, graph.incoming.offsets.diff())[:, :-1])[graph.edge_index]
    wanted = torch.tanh(targets @ block.scaled_gate()[0] + sources @ block.scaled_gate()[1] + block.gate_bias)
    assert_matches(model.coefficients(x, graph)[0], wanted)


def test_what_it_cannot_take_is_named():
    model, (x, labels) = make(label_input=True), inputs()
    weights = torch.ones(EDGE_INDEX.shape[1])
    for call, message in (
        (lambda: make()(x, EDGE_INDEX, labels), "label_input=True"),
        (lambda: model(x, EDGE_INDEX, labels + 1), "classes from 0 to 2"),
        (lambda: model(x, EDGE_INDEX, labels[1:]), "labels must have shape"),
        (lambda: model(x, EDGE_INDEX, labels.float()), "labels must be int64"),
        (lambda: model(x, ff.Graph.undirected(EDGE_INDEX, NODES)), "other conventions"),
        (lambda: model.prepare(EDGE_INDEX, NODES, -weights), "edge_weight must be 0 or more"),
        (lambda: model.prepare(EDGE_INDEX, NODES, weights / 0), "edge_weight must be finite"),
        (lambda: model.prepare(EDGE_INDEX, 2, weights), "edge_index must hold nodes"),
        (lambda: make(gate=False).coefficients(x, EDGE_INDEX), "gate=False"),
    ):
        with pytest.raises((ValueError, TypeError, IndexError), match=message):
            call()

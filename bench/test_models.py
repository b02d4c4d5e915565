"""A whole training step, as `fastfagcn train` takes it, and inference, beside the same models without us.

Every contender has the same weights, dense features, dropout rate and optimizer.
"""

from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pytest
import torch
from scipy import sparse
from torch.nn import functional

from fastfagcn.data import Dataset
from fastfagcn.training.captured_epoch import EAGER_CALLS, Captured
from fastfagcn.training.engines.full_graph import FullGraphEngine
from fastfagcn.training.metrics import node_losses
from fastfagcn.training.models import build_model
from fastfagcn.training.optimizer import Optimizer
from fastfagcn.training.scaling import FeatureScaling
from fastfagcn.training.settings import make_settings
from fastfagcn.training.splits import split_of_run

from .agreement import WrongAnswer, assert_same
from .baseline_peers import PygAPPNP, pyg_gat, pyg_gcn
from .cases import OURS, Case
from .compiling import ONE_THREAD, as_named
from .model_peers import DenseSATA, HandWrittenFAGCN, HandWrittenResidual, PygFAGCN
from .sparse_peers import PRODUCTS

SPARSE_INPUT, UNCAPTURED = f"{OURS} sparse input", f"{OURS} uncaptured"
PUBLIC_GRAPHS = ("cora", "pubmed", "squirrel", "tolokers")
DENSE_GRAPHS = ("minesweeper", "photo", "tolokers", "arxiv-like")
RANDOM_FEATURES, RANDOM_CLASSES = 64, 8
# Beyond this, one step of the dense model takes minutes on a CPU.
MOST_DENSE_NODES = 25_000
BASELINES = {"gcn": pyg_gcn, "gat": pyg_gat, "appnp": PygAPPNP}
PEER_MODELS: dict[str, Any] = {"fagcn": PygFAGCN, "sata": DenseSATA, **BASELINES}
HAND_WRITTEN = {"fagcn": HandWrittenFAGCN, "residual": HandWrittenResidual}


def plan_training(scope):
    peers = [OURS, "PyG", *PRODUCTS]
    if scope.name != "quick":
        peers += [SPARSE_INPUT, *_compiled_pyg(scope)]
    if scope.on_gpu:
        peers += [UNCAPTURED, "PyG captured"] + ["PyG compiled, captured"] * (scope.name != "quick")
    for graph in scope.graphs(quick=["skewed"], standard=PUBLIC_GRAPHS, full=["arxiv-like"]):
        for width in scope.widths(quick=[32], standard=[32], full=[128]):
            yield Case("training", graph, width, dropout=0.5), peers

    peers = [OURS, *PRODUCTS] + [UNCAPTURED, "composed captured"] * scope.on_gpu
    for graph in scope.graphs(standard=DENSE_GRAPHS):
        for width, layers in product(scope.widths(standard=[32], full=[128]), (2, 4, 6)):
            yield Case("steps", graph, width, detail=f"{layers} layers"), peers
        for width in scope.widths(standard=[64]):
            yield Case("residual-training", graph, width, dropout=0.15), peers

    peers = [OURS, SPARSE_INPUT, "PyG"] + [UNCAPTURED, "PyG captured"] * scope.on_gpu
    for graph in scope.graphs(standard=["pubmed", "squirrel"], full=PUBLIC_GRAPHS):
        for width in scope.widths(standard=[64]):
            for model in BASELINES:
                yield Case("baseline-training", graph, width, dropout=0.5, detail=model), peers

    peers = [OURS, "dense torch"] + ["dense torch captured"] * scope.on_gpu
    if scope.name == "full":
        peers.append("dense torch compiled, captured" if scope.on_gpu else "dense torch compiled")
    # All pairs of a large graph would take hours, so a user's own has to be asked for with a longer set.
    if not scope.own_graphs or scope.name != "quick":
        for graph in scope.graphs(quick=["skewed-10k"], standard=["cora", "squirrel"], full=["pubmed"]):
            for width in scope.widths(quick=[64], standard=[64]):
                yield Case("sata-training", graph, width, dropout=0.5), peers


def plan_inference(scope):
    peers = [OURS, "PyG", *PRODUCTS, *(_compiled_pyg(scope) if scope.name != "quick" else ())]
    graphs = scope.graphs(
        quick=["skewed"], standard=["pubmed", "tolokers"], full=[*PUBLIC_GRAPHS, "arxiv-like"]
    )
    for graph in graphs:
        for width in scope.widths(quick=[32], standard=[32], full=[128]):
            yield Case("inference", graph, width), peers


def _compiled_pyg(scope):
    return scope.pick(standard=["PyG compiled" + ONE_THREAD], gpu=["PyG compiled"], full=["PyG compiled"])


@pytest.fixture
def dataset(case, edges, stored, shared):
    """A graph without features or labels gets random ones. The peers take no edge weights."""

    def load():
        count, rng = edges.num_nodes, np.random.default_rng(0)
        found = stored or Dataset(case.graph, edges.edge_index.cpu().numpy(), count)
        if not found.num_features:
            found = replace(found, x=rng.standard_normal((count, RANDOM_FEATURES), dtype=np.float32))
        if found.num_classes < 2:
            found = replace(found, y=rng.integers(RANDOM_CLASSES, size=count), class_names=[], splits=[])
        return replace(found, edge_weight=None)

    return shared("dataset", load)


class Contest:
    """Our model in its engine, and on request a peer's with the same weights, data and split."""

    def __init__(self, case, dataset, device):
        self.device, self.dataset = torch.device(device), dataset
        self.is_sata = case.group == "sata-training"
        options = {"hidden": case.width, "dropout": case.dropout}
        self.settings = make_settings(options | _model_options(case))
        self.split = split_of_run(dataset, self.settings, 0)
        torch.manual_seed(0)
        sizes = dataset.num_nodes, dataset.num_features, dataset.num_classes
        self.model = build_model(self.settings, *sizes).to(device)
        self.engine = FullGraphEngine(dataset, self.settings, FeatureScaling(), self.device)
        # The trainer keeps sparse features sparse, which the peers do not.
        self.stored_features, self.engine.x = self.engine.x, self.dense_features()

    def dense_features(self):
        x = self.dataset.x
        return torch.tensor(x.toarray() if sparse.issparse(x) else x, device=self.device)

    def peer_model(self, edges, peer):
        if (products := peer.split()[0]) in PRODUCTS:
            model = HAND_WRITTEN[self.settings.model](self.model, edges, products)
        else:
            model = PEER_MODELS[self.settings.model](self.model, edges)
        with torch.no_grad():
            assert_same(model.eval()(self.dense_features()), self.engine.logits(self.model))
        return model

    def our_step(self):
        model, graph = self.model, self.engine.graph_for(self.model)
        return self._step(model, self.engine.x, lambda _, x, *rest: _our_loss(model(x, graph), *rest))

    def peer_step(self, model, peer):
        return self._step(model, self.dense_features(), as_named(_loss, peer, self.device.type))

    def _step(self, model, x, loss_of):
        nodes = torch.tensor(self.split.train, device=self.device)
        labels = torch.tensor(self.dataset.y[self.split.train], device=self.device)
        optimizer = Optimizer(model.train(), self.settings, self.device)

        def step():
            loss = loss_of(model, x, nodes, labels)
            optimizer.backward(loss)
            optimizer.step()
            return loss.detach()

        return step


def _model_options(case):
    if case.group == "steps":
        return {"model": "fagcn", "layers": int(case.detail.split()[0])}
    if case.group == "residual-training":
        return {"model": "residual", "label_input": False}
    return {"model": "sata" if case.group == "sata-training" else case.detail or "fagcn"}


def _loss(model, x, nodes, labels):
    return functional.cross_entropy(model(x).index_select(0, nodes), labels)


def _our_loss(logits, nodes, labels):
    return node_losses(logits.index_select(0, nodes), labels).mean()


def _logits(model, x):
    return model(x)


def _assert_finite(loss):
    if not loss.isfinite():
        raise WrongAnswer(f"the loss is {loss.item()}")


@pytest.mark.plan.with_args(plan_training)
def test_training_step(case, peer, device, edges, dataset, measure):
    contest = Contest(case, dataset, device)
    if peer.startswith(OURS):
        if peer == SPARSE_INPUT:
            if isinstance(contest.stored_features, torch.Tensor):
                pytest.skip("these features are dense")
            contest.engine.x = contest.stored_features
        step, capture = contest.our_step(), device == "cuda" and peer != UNCAPTURED
    elif contest.is_sata and device == "cpu" and edges.num_nodes > MOST_DENSE_NODES:
        pytest.skip("too large for the dense model on a CPU")
    else:
        step, capture = contest.peer_step(contest.peer_model(edges, peer), peer), "captured" in peer
    if capture:
        measure(Captured(step), check=_assert_finite, warm_ups=EAGER_CALLS + 3, memory_of=step)
    else:
        measure(step, check=_assert_finite)


@pytest.mark.plan.with_args(plan_inference)
def test_inference(case, peer, device, edges, dataset, measure):
    contest = Contest(case, dataset, device)
    expected = contest.engine.logits(contest.model)
    if peer == OURS:
        call, arguments = contest.model, (contest.engine.x, contest.engine.graph_for(contest.model))
    else:
        call = as_named(_logits, peer, device)
        arguments = contest.peer_model(edges, peer), contest.dense_features()
    with torch.no_grad():
        measure(lambda: call(*arguments), check=lambda logits: assert_same(logits, expected))

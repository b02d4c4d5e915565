"""The all-pairs losses, forward and backward."""

from functools import partial

import pytest
import torch

import fastfagcn as ff

from . import pairwise_loss_peers as peers
from .agreement import WrongAnswer, assert_same
from .cases import OURS, Case
from .test_pairwise import Size, forward_backward, random_edges, random_rows

BCE, SYMMETRIC, RECTANGULAR = "cross-entropy", "log-sum-exp", "log-sum-exp of q and k"
# At a temperature of 0.01, a CPU can no longer leave out the search for each row's largest score.
COLD = "log-sum-exp with scores up to 100"


def plan_losses(scope):
    contenders = [OURS, *peers.chunked_peers(scope.device)]
    if scope.name == "quick":
        contenders = [peer for peer in contenders if "compiled" not in peer]
    for nodes in scope.pick(quick=[32_768 if scope.on_gpu else 4096], standard=[20_000], gpu=[131_072]):
        for width in scope.widths(quick=[64], standard=[32, 128], gpu=[64], full=[16, 100]):
            for dtype in ("float32", "bfloat16") if scope.on_gpu else ("float32",):
                usual = [BCE, SYMMETRIC, RECTANGULAR]
                for kind in scope.pick(quick=usual, standard=[*usual, COLD], gpu=usual[:2], full=usual):
                    yield Case("pair-losses", "", width, dtype, detail=str(Size(nodes, kind))), contenders


def plan_growth(scope):
    """Memory at n and at 10n."""
    for kind in (BCE, SYMMETRIC):
        for nodes in scope.pick(standard=[6000, 60_000], full=[20_000, 200_000], gpu=[60_000, 600_000]):
            yield Case("pair-losses-growth", width=32, detail=str(Size(nodes, kind))), [OURS]


class Problem:
    """A case's inputs. Scores have variance 1, except in the cold case, and a node has about 20 edges."""

    def __init__(self, case, device):
        nodes, self.kind = Size.of(case).nodes, Size.of(case).kind
        draw = partial(random_rows, case, device, scale=case.width**-0.25)
        self.q = draw()
        if self.kind == COLD:
            self.q = (10 * torch.nn.functional.normalize(self.q.detach())).requires_grad_()
        self.k = draw() if self.kind == RECTANGULAR else self.q
        if self.kind == BCE:
            self.graph = ff.Graph.undirected(random_edges(nodes, device), nodes)
            self.pos_weight = nodes**2 / self.graph.num_edges - 1

    def ours(self):
        if self.kind == BCE:
            return forward_backward(ff.gram_bce_loss, (self.q, self.graph, self.pos_weight), self.q, None)
        loss = ff.pairwise_logsumexp(self.q, self.k, skip_diagonal=self.k is self.q).mean()
        return loss, *torch.autograd.grad(loss, [self.q] if self.k is self.q else [self.q, self.k])

    def step_of(self, peer):
        if self.kind == BCE:
            return peers.cross_entropy(peer, self.q, self.graph.edge_index, self.pos_weight)
        return peers.logsumexp(peer, self.q, self.k)


@pytest.mark.plan.with_args(plan_losses)
def test_losses(case, peer, device, measure, shared):
    problem = shared("problem", lambda: Problem(case, device), case)
    # Each peer is checked against fastfagcn, and fastfagcn against the first peer.
    witness = problem.step_of(peers.chunked_peers(device)[0]) if peer == OURS else problem.ours
    measure(
        problem.ours if peer == OURS else problem.step_of(peer),
        check=lambda found: assert_same(found, witness(), case.dtype),
        warm_ups=2 if device == "cuda" else 1,
    )


@pytest.mark.plan.with_args(plan_growth)
def test_growth(case, peer, device, measure):
    problem = Problem(case, device)

    def check(found):
        """A peer would take minutes. `test_losses` compares the answers."""
        if not all(each.isfinite().all() for each in found):
            raise WrongAnswer("the loss or its gradient is not finite")

    measure(problem.ours, check=check, warm_ups=1)

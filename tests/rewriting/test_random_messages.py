"""Message functions that are put together at random give the same values and gradients when rewritten."""

import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch_geometric.utils import scatter, softmax

from fastfagcn.rewriting import indices, sums
from tests.rewriting.harness import Written, compare, example

NODES, EDGES, WIDTH = 9, 23, 6

# In these templates {R} is an expression with a row for each edge, and {S} one with a number for each.
ROWS = """
{R} + {R}; {R} - {R}; {R} * {R}; {S} * {R}; {R} * {S}; {R} + {S}; -{R}; 0.5 * {R}; {R} / 3; 1 - {R}
{R} * m.vector; {R} + m.vector; {R} / (2 + {S}.sin()); {R}.tanh(); {R}.relu(); {R}.sigmoid(); F.gelu({R})
m.square({R}); {R} @ m.square.weight; m.pair_map(torch.cat([{R}, {R}], 1)); F.normalize({R}); {R}.softmax(-1)
torch.cat([{R}[:, :2], {R}[..., 2:]], -1); torch.cat({R}.chunk(2, 1)[::-1], 1); {R}.clone().mul_({S})
({R} + 0).add_({R}); ({R} * 1).relu_(); {R}.detach(); {R}.to(x.dtype); {R}.t().t(); {R}.clamp(-1, 1)
({R}.reshape(-1, 2, 3) * {H}[..., None]).flatten(1); {S}.expand(-1, 6) * {R}; F.dropout({R}, 0.5, False)
{R}[:, (5, 4, 3, 2, 1, 0)]; edited({R}); {R} / (0.01 + {S}.abs()); ({R}.t() * {S}.t()).erf().t()
({R}.reshape(-1, 2, 3).transpose(0, 1) * 2).transpose(0, 1).flatten(1)
({R}.reshape(-1, 6, 1) * {H}[:, None]).mean(2); torch.einsum("ef,gf->eg", {R}, m.square.weight)
"""
SCORES = """
{S} + {S}; {S} - {S}; {S} * {S}; {S}.tanh(); {S}.sigmoid(); {S}.relu(); F.leaky_relu({S}, 0.2); 2 * {S} + 1
m.score({R}); m.pair_score(torch.cat([{R}, {R}], -1)); ({R} * {R}).sum(-1, keepdim=True); {R}.mean(1)[:, None]
({R} @ m.vector).unsqueeze(1); softmax({S}, i, None, len(x)); softmax({S}.squeeze(1), j).view(-1, 1)
(m.vector @ {R}.t())[:, None]; m.score.weight.mm({R}.transpose(1, 0)).t()
{R}[:, 1:2]; {H}.sum(1, True); F.cosine_similarity({R} + 3, {R} - 3)[:, None]
"""
HEADS = """
{H} + {H}; {H} * {S}; {H} + {S}; {H}.tanh(); softmax({H}, i); softmax(F.leaky_relu({H} + {H}), i); {R}[:, :2]
({R}.reshape(-1, 2, 3) * {R}.reshape(-1, 2, 3)).sum(-1)
"""
LEAVES = {
    "R": "x[j]; x[i]; at_source; at_target; x.sin().index_select(0, j); attributes",
    "S": "x[:, :1][j]; x[i, :][:, 2:3]; scale[j][:, None]; scale[i].view(-1, 1); attributes[:, :1]",
    "H": "x[:, :2][j]; x[:, 4:][i]; attributes[:, :2]",
}
RESULTS = """
scatter({R}, i, 0, len(x)); scatter({R}, j, 0, len(x), "mean"); x.index_add(0, i, {R})
scatter({R}, i, 0, reduce="max"); scatter({R} * (i < j)[:, None], i, 0, len(x)); {S}; {R}
scatter({S} * {R}, i, 0, len(x)).add_(1); scatter({R}.reshape(-1, 2, 3) * {H}[..., None], i, 0, len(x))
"""
TEMPLATES = {"R": ROWS, "S": SCORES, "H": HEADS}
FUNCTION = """
def body(m, x, j, i):
    at_source, at_target, scale = x[j], x[i], x.detach()[:, 0].cos()
    attributes = torch.arange(len(j) * 6, dtype=x.dtype).view(-1, 6).cos()
    return {}
"""


def edited(rows):
    rows = rows * 1
    view = rows[:, 1:]
    rows[::2] = 1
    view.mul_(2)
    return rows + view[:, :1]


def choices(text):
    return st.sampled_from([part.strip() for part in text.strip().replace("\n", ";").split(";")])


@st.composite
def expressions(draw, templates, depth):
    first, *rest = draw(choices(templates)).split("{")
    for piece in rest:
        kind, is_leaf = piece[0], depth == 0 or draw(st.integers(0, 3)) == 3
        first += f"({draw(expressions(LEAVES[kind] if is_leaf else TEMPLATES[kind], depth - 1))}){piece[2:]}"
    return first


@pytest.mark.slow
@settings(max_examples=int(os.environ.get("FASTFAGCN_EXAMPLES", "25")))
@given(st.lists(expressions(RESULTS, 3), min_size=3, max_size=3))
def test_random_message_functions(results):
    names = {
        "torch": torch,
        "F": F,
        "scatter": scatter,
        "softmax": softmax,
        "edited": edited,
        "__name__": __name__,
    }
    exec(FUNCTION.format(", ".join(results)), names)
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(indices, "FEWEST_EDGES", 2)
        patch.setattr(sums, "FEWEST_WIDE_GATES", 0)
        compare(Written(names["body"], WIDTH), *example(NODES, EDGES, WIDTH))

import io
from dataclasses import replace

import numpy as np
import pytest
import torch

import fastfagcn as ff


def test_the_coefficients_are_the_gates_of_the_edges_that_they_stand_beside(small, tmp_path, device):
    small.ids = np.array([f"n{k}" for k in range(120)], dtype=object)
    small.y[:10] = -1
    model = ff.train(small, model="fagcn", out=tmp_path, epochs=20, device=device).model.cpu()
    explanation = ff.explain(tmp_path, small, device=device)
    edges = explanation.edges
    graph = model.prepare(torch.from_numpy(small.edge_index), 120)
    gates = model.coefficients(torch.from_numpy(small.x), graph).detach().numpy()
    sources, targets = graph.edge_index.numpy()
    assert (list(edges["source"]), list(edges["target"])) == (
        list(small.ids[sources]),
        list(small.ids[targets]),
    )
    np.testing.assert_allclose(
        edges[["layer_1", "layer_2", "coefficient"]].T, [*gates, gates.mean(0)], atol=1e-5
    )
    assert list(edges["source_class"].isna()) == list(sources < 10)

    into_one_from_two = (small.y[targets] == 1) & (small.y[sources] == 2)
    expected = gates.mean(0)[into_one_from_two].mean()
    assert explanation.class_map().loc["1", "2"] == pytest.approx(expected, abs=1e-5)
    known = (sources >= 10) & (targets >= 10)
    assert explanation.summary()["homophily"] == pytest.approx(
        (small.y[sources] == small.y[targets])[known].mean()
    )


def test_sata_lists_kept_and_added_edges_and_their_homophily(small, tmp_path, device):
    ff.train(small, out=tmp_path, model="sata", epochs=10, threshold=0.1, device=device)
    explanation = ff.explain(tmp_path, small, added=40, device=device)
    edges, added = explanation.edges, explanation.added
    assert len(added) == 40 and edges.merge(added, on=["source", "target"]).empty
    assert edges["kept_weight"].between(0, 1).all()
    weights = np.concatenate([edges["kept_weight"], added["added_weight"]])
    same = np.concatenate([small.y[table["source"]] == small.y[table["target"]] for table in (edges, added)])
    assert explanation.summary()["homophily_after"] == pytest.approx(
        weights[same].sum() / weights.sum(), rel=1e-5
    )


@pytest.mark.parametrize(
    "options, changes, names",
    [
        (
            {"layers": 1},
            {"class_names": [r"$\frac{$", "a\nb", "_c", "d" * 300], "name": "$x^{$"},
            ["coefficients"],
        ),
        (
            {"model": "sata", "augment": False},
            {"edge_index": np.empty((2, 0), np.int32)},
            ["edges", "homophily"],
        ),
    ],
)
def test_awkward_names_and_graphs_are_drawn(small, tmp_path, options, changes, names):
    data = replace(small, **changes)
    ff.train(data, out=tmp_path, epochs=1, **options)
    explanation = ff.explain(tmp_path, replace(data, y=None))
    assert explanation.classes_are_predicted
    figures = ff.plot_explanation(explanation)
    assert list(figures) == [*names, "class_map", "training"]
    for figure in figures.values():
        figure.savefig(picture := io.BytesIO(), dpi=20)
        assert picture.getvalue().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("error:Glyph")
def test_characters_that_the_font_lacks_are_spelled_out(small, tmp_path):
    small.class_names = ["鳥", "犬", "Zoë", "кот"]
    ff.train(small, model="fagcn", out=tmp_path, epochs=1)
    figure = ff.plot_explanation(ff.explain(tmp_path, small))["class_map"]
    figure.savefig(io.BytesIO(), dpi=20)
    labels = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert labels == [r"\u9ce5", r"\u72ac", "Zoë", "кот"]


def test_no_axis_of_shares_runs_past_100_percent(small, tmp_path):
    ff.train(small, model="fagcn", out=tmp_path, epochs=1)
    explanation = ff.explain(tmp_path, small)
    explanation.edges["layer_1"] = 1.0
    assert max(ff.plot_explanation(explanation)["coefficients"].axes[0].get_yticks()) == pytest.approx(1)

"""Edges that do not fit their table stop the reading, and the option that the message names settles it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastfagcn.data import DataError
from fastfagcn.data.encoder import Encoder
from tests.data.compare import named_edges


def lines(rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def ring(ids):
    ids = list(ids)
    return list(zip(ids, ids[1:] + ids[:1], strict=True))


def labels(ids):
    return lines([("id", "label"), *((node, "ab"[k % 2]) for k, node in enumerate(ids))])


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("linked", [40, 38])
def test_ids_that_are_counted_from_another_start(load, start, linked):
    edges = lines(ring([*range(start, start + linked - 1), start + (39 if start else linked - 1)]))
    nodes = labels(range(1 - start, 41 - start))
    with pytest.raises(DataError, match=f"ids run from {start} .* --id row-from-{start} .* --partial"):
        load(edges, nodes)
    has_isolated_end = linked < 40 and not start
    dataset = load(edges, nodes, id=f"row-from-{start}", partial=has_isolated_end)
    assert (dataset.num_nodes, dataset.x, dataset.edge_index[:, 0].tolist()) == (40, None, [0, 1])
    assert load(edges, nodes, partial=True).num_nodes == 41


def test_new_data_is_asked_too_unless_a_checksum_will_tell(load):
    encoder = Encoder.of(load(lines(ring(range(40))), labels(range(40))))
    data = lines(ring(range(40))), labels(range(1, 41))
    with pytest.raises(DataError, match="ids run from 0"):
        load(*data, encoder=encoder)
    assert load(*data, encoder=encoder, skip=["questions"]).num_nodes == 41


def test_a_table_of_other_nodes_that_shares_a_few_ids(load):
    edges, nodes = lines(ring(range(100))), labels(range(97, 200))
    with pytest.raises(DataError, match=r"only 3 of its 100 ids are in .* --partial"):
        load(edges, nodes)
    assert load(edges, nodes, partial=True).num_nodes == 200


@pytest.mark.parametrize("prefix, relations", [("g", ["pp"]), ("g", ["is_a", "part_of"]), ("", [0, 1, 2])])
@pytest.mark.parametrize("has_table", [False, True])
def test_triples(load, prefix, relations, has_table):
    ids = [f"{prefix}{k}" for k in np.random.default_rng(0).permutation(30)]
    edges = lines([(a, relations[k % len(relations)], b) for k, (a, b) in enumerate(ring(ids))], "\t")
    nodes = labels(ids) if has_table else None
    with pytest.raises(DataError, match="--ends 1,3"):
        load(edges, nodes)
    assert named_edges(load(edges, nodes, ends=[1, 3])) == ring(ids)


@pytest.mark.parametrize("form", ["{!r}", "{:.5E}", "{:.1f}"])
@pytest.mark.parametrize("has_table", [False, True])
def test_long_ids_that_were_rounded(load, form, has_table):
    ids = [1_290_000_000_000_000_001 + k * 1_234_567_890_123 for k in range(30)]
    edges = lines([("source", "target"), *((a, form.format(float(b))) for a, b in ring(ids))])
    with pytest.raises(DataError, match=r"line 2, column 'target': the id .* has been rounded"):
        load(edges, labels(ids) if has_table else None)


def test_a_round_id_as_r_writes_it_is_whole(load):
    assert load("99999,1e+05\n100000,7\n").ids.tolist() == ["7", "99999", "100000"]


@pytest.mark.parametrize("delimiter", " ,")
def test_ids_that_the_delimiter_cuts_apart(load, delimiter):
    pairs = ring(str((k // 3, k % 3)) for k in range(9))
    with pytest.raises(DataError, match=r"line 1.* is part of an id; put a tab"):
        load(lines(pairs, delimiter))
    assert named_edges(load(lines(pairs, "\t"))) == pairs


@pytest.mark.parametrize(
    "header, count", [("user_id,product_id", 30), ("userId,itemId", 60), ("shopId,brandId", 30)]
)
def test_two_kinds_of_thing_with_the_same_numbers(load, header, count):
    pairs, nodes = [(k, 7 * k % count) for k in range(60)], labels(range(60))
    with pytest.raises(DataError, match=f"is '0' the same node in .* --ends '{header}'"):
        load(f"{header}\n{lines(pairs)}", nodes)
    assert load(f"{header}\n{lines(pairs)}", nodes, ends=header.split(",")).num_nodes == 60
    assert load(f"{header}\n{lines((a, f'p{b}') for a, b in pairs)}", nodes).num_nodes == 60 + count


@pytest.mark.parametrize(
    "header", ["user_id,friend_id", "user1,user2", "follower_id,followee_id", "payer,payee"]
)
def test_two_parts_of_one_kind_of_thing(load, header):
    assert load(f"{header}\n{lines(ring(range(60)))}").num_nodes == 60


def test_a_first_edge_between_unlisted_nodes_that_recur_far_below(load):
    ids = [f"u{k}" for k in range(200)]
    pairs = [("x1", "x2"), *ring(ids), ("x1", "u3")]
    assert named_edges(load(lines(pairs), labels(ids))) == pairs
    assert named_edges(load(lines([("one", "other"), *pairs[1:]]), labels(ids))) == pairs[1:]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"ends": [1, "source"]}, "--ends names column 1 twice"),
        ({"weight": "target"}, "'target' cannot be both"),
        ({"weight": 1}, "'source' cannot be both"),
        ({"label": "id"}, "'id' cannot be both"),
        ({"id": 2}, "'label' cannot be both"),
    ],
)
def test_one_column_plays_one_part(load, options, message):
    with pytest.raises(DataError, match=message):
        load("source,target\n0,1\n", labels(range(2)), **options)


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.sampled_from([0.05, 0.5, 0.9, 1]), st.integers(0, 1), st.integers(50, 600))
def test_some_labels_isolated_nodes_and_further_columns_raise_no_doubt(load, seed, share, start, count):
    rng = np.random.default_rng(seed)
    pairs = start + rng.integers(200, size=(count, 2))
    listed = {*(start + np.flatnonzero(rng.random(200) < share)), pairs[0, 0]}
    edges = lines(np.column_stack([pairs, rng.integers(1, 6, count), np.arange(count)]))
    dataset = load(edges, labels(sorted(listed)))
    assert named_edges(dataset) == [(str(a), str(b)) for a, b in pairs]

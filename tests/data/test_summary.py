import json
import statistics

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fastfagcn.data import Dataset
from fastfagcn.data.summary import summarize


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5))), st.sampled_from([6, 9, 500]))
def test_against_counting_by_hand(pairs, num_nodes):
    y = np.arange(num_nodes) % 3 - 1
    found = summarize(Dataset("g", np.array(pairs, np.int32).reshape(-1, 2).T, num_nodes, y=y))
    alike = [bool(y[a] == y[b]) for a, b in pairs if min(y[a], y[b]) >= 0]
    sources, targets = ([pair[end] for pair in pairs] for end in (0, 1))
    expected = {
        "homophily": statistics.mean(alike) if alike else None,
        "duplicates": len(pairs) - len(set(pairs)),
        "loops": sum(a == b for a, b in pairs),
        "isolated": num_nodes - len({end for a, b in pairs if a != b for end in (a, b)}),
        "symmetric": sorted(pairs) == sorted(zip(targets, sources, strict=True)),
        "labelled": np.count_nonzero(y >= 0),
        "degrees": {
            "mean": len(pairs) / num_nodes,
            "median_in": statistics.median(map(targets.count, range(num_nodes))),
            "max_in": max(map(targets.count, range(6))),
            "max_out": max(map(sources.count, range(6))),
        },
    }
    assert {key: json.loads(json.dumps(found[key])) for key in expected} == expected


def test_the_largest_node_count_costs_nothing():
    found = summarize(Dataset("g", np.array([[0], [2**31 - 2]], np.int32), 2**31 - 1))
    assert (found["isolated"], found["features"], found["classes"]) == (2**31 - 3, 0, 0)

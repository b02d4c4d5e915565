"""Tables of a realistic size, as pandas saves them.

Arrow changes to a faster scan once it has met thousands of long cells, which small examples never reach.
"""

import numpy as np
import pandas as pd
import pytest

from fastfagcn.data import DataError, load_dataset

NODES = 5000


def save_graph(folder, ids, values):
    """The paths of an edge list and of a node table whose features are `values`."""
    ends = np.random.default_rng(0).choice(ids, size=(4 * NODES, 2))
    pd.DataFrame(ends, columns=["source", "target"]).to_csv(folder / "edges.csv", index=False)
    table = pd.DataFrame({"id": ids, "label": np.arange(NODES) % 2}).join(
        pd.DataFrame(values).add_prefix("f")
    )
    table.to_csv(folder / "nodes.csv", index=False)
    return folder / "edges.csv", folder / "nodes.csv"


# Whether the scan misses the end of a file depends on where its last bytes fall, so the widths vary.
@pytest.mark.parametrize("width", [1, 3, 8, 20])
@pytest.mark.parametrize("id_pattern", ["{}", "customer-{:032}"])
def test_floats_at_full_precision_are_read(tmp_path, id_pattern, width):
    values = np.random.default_rng(width).random((NODES, width))
    edges, nodes = save_graph(tmp_path, list(map(id_pattern.format, range(NODES))), values)
    np.testing.assert_allclose(load_dataset(edges, nodes=nodes).x, values, rtol=1e-6)


def test_a_quote_that_is_never_closed_is_still_found(tmp_path):
    edges, nodes = save_graph(tmp_path, range(NODES), np.random.default_rng(0).random((NODES, 8)))
    start, _, last_cell = nodes.read_text().rpartition(",")
    nodes.write_text(f'{start},"{last_cell}')
    with pytest.raises(DataError, match=f"line {NODES + 1}: a quote is never closed"):
        load_dataset(edges, nodes=nodes)

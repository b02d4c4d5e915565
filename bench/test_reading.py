"""Reading an edge list from CSV, beside pandas parsing the same file with its own parser and with pyarrow's.

pandas stops at two columns of values. We also check every id and number the nodes, and, with a node table,
read that too.
"""

import numpy as np
import pandas as pd
import pytest

from fastfagcn.data import load_dataset
from fastfagcn.data.writing import write_table

from .agreement import WrongAnswer
from .cases import OURS, Case

PANDAS_ENGINES = {"pandas read_csv": "c", "pandas with pyarrow": "pyarrow"}
WITH_NODES = f"{OURS}, with a node table"
EDGES_PER_NODE = 10


def plan(scope):
    # Reading does not involve the GPU.
    for num_edges in scope.pick(quick=[100_000], standard=[10_000_000], gpu=[]):
        for kind in ("integer", "text"):
            yield (
                Case("reading", detail=f"{num_edges:,} edges, {kind} ids"),
                [OURS, WITH_NODES, *PANDAS_ENGINES],
            )


def write_files(folder, num_edges, kind):
    """Returns the nodes' ids and the edges between them."""
    rng = np.random.default_rng(0)
    numbers = rng.permutation(num_edges // EDGES_PER_NODE)
    ids = pd.Series(numbers) if kind == "integer" else "user_" + pd.Series(numbers).astype(str)
    ends = rng.integers(len(ids), size=(2, num_edges), dtype=np.int32)
    edges = pd.DataFrame({"source": ids.array.take(ends[0]), "target": ids.array.take(ends[1])})
    write_table(edges, folder / "edges.csv")
    write_table(pd.DataFrame({"id": ids, "label": numbers % 4}), folder / "nodes.csv")
    return folder, ids.astype(str).to_numpy(object), ends


@pytest.mark.plan.with_args(plan)
def test_reading(case, peer, shared, tmp_path, measure):
    count, _, kind, _ = case.detail.split()
    num_edges = int(count.replace(",", ""))
    folder, ids, ends = shared("files", lambda: write_files(tmp_path, num_edges, kind), version=case.detail)
    sample = slice(None, None, 101)

    def read():
        if peer in PANDAS_ENGINES:
            return pd.read_csv(folder / "edges.csv", engine=PANDAS_ENGINES[peer])
        return load_dataset(folder / "edges.csv", nodes=folder / "nodes.csv" if peer == WITH_NODES else None)

    def check(result):
        if peer in PANDAS_ENGINES:
            found = result.iloc[sample].to_numpy().T
        else:
            found = result.edge_index[:, sample]
            found = found if result.ids is None else result.ids[found]
        if not np.array_equal(found.astype(str), ids[ends[:, sample]].astype(str)):
            raise WrongAnswer("the edges read are not those written")

    measure(read, check=check, work=(num_edges, "edges"), warm_ups=1, on="cpu")

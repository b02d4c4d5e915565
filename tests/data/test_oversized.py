"""A small file that stands for more than the memory holds is refused by name, before it is expanded."""

import gzip
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from fastfagcn.data import DataError, errors, load_dataset

MEMORY = 4 << 20
EDGES = np.zeros((2, 1), int)
HEADER = b"%%MatrixMarket matrix coordinate pattern general\n"


def text(start, piece):
    return lambda path: path.write_bytes(gzip.compress(start) + 64 * gzip.compress(piece * (1 << 18)))


def arrays(**contents):
    return lambda path: np.savez_compressed(path, **{"edge_index": EDGES, **contents})


def parquet(path):
    pd.DataFrame(np.zeros((1 << 20, 2), np.int8), columns=["source", "target"]).to_parquet(path)


CASES = {
    "line.csv.gz": (text(b"source,target\n1,2\n", b"1"), "is longer than"),
    "rows.csv.gz": (text(b"source,target\n", b"1,2\n"), "does not fit in memory"),
    "plain.csv": (lambda path: path.write_bytes(b"1,2\n" * (1 << 19)), "does not fit in memory"),
    "announced.mtx.gz": (text(HEADER + b"2 2 8589934592\n", b"1 2\n"), "the number of entries must be"),
    "unannounced.mtx.gz": (text(HEADER + b"2 2 1\n", b"1 2\n"), "does not fit in memory"),
    "repeats.parquet": (parquet, "does not fit in memory"),
    "zeros.npz": (arrays(x=np.broadcast_to(np.float32(0), (2, MEMORY))), "x: does not fit in memory"),
    "bytes.npz": (arrays(x=np.broadcast_to(False, (2, MEMORY // 4))), "x: does not fit in memory"),
    "mask.npz": (arrays(num_nodes=2**31 - 1, val_mask=np.ones(3, bool)), "the val mask has shape"),
    "splits.npz": (
        arrays(edge_index=EDGES[:, :0], num_nodes=0, val_mask=np.empty((10**9, 0), bool)),
        "the val mask has 1000000000 splits",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_refused_within_the_memory(name, tmp_path, monkeypatch, short_line_limit):
    write, message = CASES[name]
    write(tmp_path / name)
    monkeypatch.setattr(errors, "host_memory", lambda: MEMORY)
    with pytest.raises(DataError, match=f"{name}.*{message}"):  # This one also imports the reader.
        load_dataset(tmp_path / name)
    tracemalloc.start()
    try:
        with pytest.raises(DataError):
            load_dataset(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < MEMORY
    finally:
        tracemalloc.stop()

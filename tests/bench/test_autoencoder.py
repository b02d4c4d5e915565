import numpy as np
import torch

from bench.accuracy.autoencoder import main, split_edges


def as_set(pairs):
    return set(map(tuple, pairs.T.tolist()))


def test_the_split_holds_out_edges_and_as_many_other_pairs():
    edge_index = torch.randint(60, (2, 500))
    edges = {(min(pair), max(pair)) for pair in as_set(edge_index) if pair[0] != pair[1]}
    train, validation, test = split_edges(edge_index, 60)
    linked, unlinked = zip(validation.chunk(2, dim=1), test.chunk(2, dim=1), strict=True)
    assert [part.shape[1] for part in linked] == [len(edges) // 20, len(edges) // 10]
    linked, unlinked = torch.cat([train, *linked], dim=1), torch.cat(unlinked, dim=1)
    assert as_set(linked) == edges and linked.shape[1] == len(edges)
    assert len(as_set(unlinked) - edges) == unlinked.shape[1] and (unlinked[0] < unlinked[1]).all()


def test_every_loss_finds_the_links_within_communities(tmp_path, capsys):
    sources, steps = np.random.default_rng(0).integers(200, size=(2, 1200))
    edge_index = np.stack([sources, (sources + 10 * steps) % 200])
    np.savez(tmp_path / "planted.npz", edge_index=edge_index, num_nodes=200, x=np.eye(200, dtype=np.float32))
    main(["--graph=planted", f"--data={tmp_path}", "--runs=1", "--epochs=30"])
    name, *cells = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert name == "planted" and len(cells) == 3 and all(float(cell.split()[0]) > 80 for cell in cells)

"""PyG's `GraphSAGE` on photo, trained with both switches and with neither: test accuracy and time an epoch.

The switches are `fastfagcn.loader` and `accelerate`. PyG's own loader needs pyg-lib or torch-sparse.
"""

import argparse
import statistics
import warnings

import torch
from scipy import sparse
from torch.nn.functional import cross_entropy
from torch_geometric import loader as pyg_loaders
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

import fastfagcn as ff
from fastfagcn import loader as our_loaders
from fastfagcn.data import load_dataset

from .graphs import edges_of_dataset, public_file
from .machine import describe_machine
from .options import add_device_and_data
from .timing import synchronized_clock

WIDTH, DROPOUT, FANOUT, BATCH_SIZE, EPOCHS = 64, 0.5, [15, 10], 1024, 20


def train(data: Data, seed: int, is_switched: bool, device: str) -> tuple[float, float]:
    """The last model's accuracy on 40% of the nodes after training on the rest, and the median epoch."""
    torch.manual_seed(seed)
    train_nodes, test_nodes = torch.randperm(data.num_nodes).tensor_split([data.num_nodes * 3 // 5])
    model = GraphSAGE(data.num_features, WIDTH, len(FANOUT), int(data.y.max()) + 1, DROPOUT).to(device)
    model, loaders = (ff.accelerate(model), our_loaders) if is_switched else (model, pyg_loaders)
    loader = loaders.NeighborLoader(data, FANOUT, train_nodes, batch_size=BATCH_SIZE, shuffle=True)
    optimizer, seconds = torch.optim.Adam(model.parameters(), lr=0.003), []
    for _ in range(EPOCHS):
        started = synchronized_clock()
        for batch in loader:
            batch = batch.to(device)
            optimizer.zero_grad()
            logits = model(batch.x, batch.edge_index)[: batch.batch_size]
            cross_entropy(logits, batch.y[: batch.batch_size]).backward()
            optimizer.step()
        seconds.append(synchronized_clock() - started)
    with torch.no_grad():
        predicted = model.eval()(data.x.to(device), data.edge_index.to(device)).argmax(1).cpu()
    return 100 * (predicted == data.y)[test_nodes].float().mean().item(), statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.loader_accuracy", description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="splits, each trained on in both ways")
    add_device_and_data(parser.add_argument)
    options = parser.parse_args()
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    warnings.filterwarnings("ignore", "Using 'NeighborSampler' without a 'pyg-lib'")
    dataset = load_dataset(public_file("photo", options.data))
    edge_index = edges_of_dataset("photo", dataset, "cpu").edge_index
    x = torch.tensor(sparse.csr_array(dataset.x).toarray())
    data = Data(x=x, y=torch.tensor(dataset.y).long(), edge_index=edge_index)
    ways = {"PyG": False, "both switches": True}
    runs = [[train(data, seed, way, device) for way in ways.values()] for seed in range(options.runs)]
    print(describe_machine(device)["hardware"])
    print("\n| | Test accuracy, % | An epoch, s |\n|---|--:|--:|")
    for name, results in zip(ways, zip(*runs, strict=True), strict=True):
        scores, seconds = zip(*results, strict=True)
        accuracy = f"{statistics.mean(scores):.1f} ± {statistics.pstdev(scores):.1f}"
        print(f"| {name} | {accuracy} | {statistics.median(seconds):.3f} |")


if __name__ == "__main__":
    main()

"""A script with two ranks: DDP's gradients must be the mean of PyG's over both ranks' graphs."""

import copy
import sys

import torch
import torch.distributed as dist
import torch_geometric.nn as pyg

import fastfagcn as ff
from tests.fa_conv_cases import WIDTH, assert_all_match, features, gradients, twin_stacks
from tests.graphs import random_edges


def main(rank, store):
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    for is_rewritten in (False, True):
        torch.manual_seed(0)
        theirs = pyg.GraphSAGE(WIDTH, WIDTH, 2).double() if is_rewritten else twin_stacks()[1]
        ours, found = copy.deepcopy(theirs), []
        model = ff.accelerate(torch.nn.parallel.DistributedDataParallel(ours), report=found.append)
        for step in range(3):
            cases = [(features(nodes, WIDTH), random_edges(nodes, 600, step)[0]) for nodes in (8, 13)]
            model.zero_grad()
            model(*cases[rank]).sin().sum().backward()
            summed = gradients([theirs(*case) for case in cases], list(theirs.parameters()))
            assert_all_match([2 * parameter.grad for parameter in ours.parameters()], summed)
        assert found[-1].converted
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (sys.argv[1],), nprocs=2, start_method="fork")

"""A script with two ranks: DDP's gradients must be the mean of PyG's over both ranks' graphs."""

import sys

import torch
import torch.distributed as dist

import fastfagcn as ff
from tests.fa_conv_cases import WIDTH, assert_all_match, features, gradients, twin_stacks
from tests.graphs import random_edges


def main(rank, store):
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    ours, theirs = twin_stacks()[1], twin_stacks()[1]
    model = ff.accelerate(torch.nn.parallel.DistributedDataParallel(ours))
    assert type(ours.convs[0]) is ff.FAConv
    for step in range(3):
        cases = [(features(nodes, WIDTH), random_edges(nodes, 40, step)[0]) for nodes in (8, 13)]
        model.zero_grad()
        model(*cases[rank]).sin().sum().backward()
        summed = gradients([theirs(*case) for case in cases], list(theirs.parameters()))
        assert_all_match([2 * parameter.grad for parameter in ours.parameters()], summed)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (sys.argv[1],), nprocs=2, start_method="fork")

"""Full-graph training with the nodes divided among the ranks of a torch.distributed process group."""

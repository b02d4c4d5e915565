"""The public functions: argument checks, autograd and `torch.library` registration."""

"""Models on graphs beyond one device: sampled mini-batches to train, and layer by layer to evaluate."""

"""The entry points, `compile` and the `torch.compile` backend, which pick a path for each call."""

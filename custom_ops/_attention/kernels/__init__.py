"""The Triton kernels of dense attention. Their reference is `TorchBackend`."""

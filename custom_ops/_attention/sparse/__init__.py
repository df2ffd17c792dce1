"""Double Sparsity, and a hot buffer on the device for a KV cache in host memory."""

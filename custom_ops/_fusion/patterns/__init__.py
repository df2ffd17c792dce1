"""Find linear layers, norms, activations and RoPE in an FX graph, and replace them by the fused op."""

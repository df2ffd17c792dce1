"""Layers that keep a fixed amount of state for each request: a short convolution, and gated DeltaNet."""

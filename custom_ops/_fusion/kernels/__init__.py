"""The Triton kernels of a fused layer, their tile sizes and their launch."""

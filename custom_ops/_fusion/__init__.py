"""Fuse a decode step's linear layers with what comes before and after them, into one kernel each.

`fusion_pass.py` is what the compiler calls. `patterns/` finds the layers in an FX graph, and replaces each by
an op in `op.py`. `layer.py` and `heads.py` define what those compute, and `kernels/` computes it on a GPU.
"""

"""Fuse a decode step's linear layers with what comes before and after them, into one kernel each.

`fusion_pass.py` is what the compiler calls. `patterns/` finds the layers in an FX graph, and replaces each by
the op in `op.py`. `layer.py` defines what that op computes, and `kernels/` computes it on a GPU.
"""

"""Attention of a few queries over dense keys and values, such as a runner's own static cache, with any mask.

Fusion puts it in the place of `scaled_dot_product_attention`, which is its reference. `op.py` has the ops
that a compiled piece calls, `run.py` their launches, and `kernels.py` the kernels.
"""

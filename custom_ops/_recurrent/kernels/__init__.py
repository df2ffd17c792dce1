"""The Triton kernels of recurrent layers. Their reference is `../reference.py`."""

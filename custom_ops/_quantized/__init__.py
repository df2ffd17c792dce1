"""Linear layers whose weights take 8 or 4 bits: the formats, their storage, the module and its kernels."""

"""Turn a program's pieces into kernels, through passes and Inductor, and launch those kernels."""

"""C kernels for common model families, on x86 and ARM CPUs."""

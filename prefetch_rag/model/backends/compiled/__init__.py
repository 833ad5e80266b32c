"""This back end runs common model families on C kernels, for x86 and ARM CPUs."""

"""The GPU back end: Triton kernels around the model's own linears, replayed as CUDA graphs.

`backend` can be imported where Triton is not installed.
"""

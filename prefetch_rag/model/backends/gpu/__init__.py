"""The GPU back end runs Triton kernels around the model's own linears, replayed as CUDA graphs.

`backend` can be imported where Triton is not installed.
"""

"""C kernels for Llama-style models on x86 CPUs, built for this CPU at first use."""

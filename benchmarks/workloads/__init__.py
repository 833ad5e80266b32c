"""These benchmarks judge and time the prompts that people's pipelines make."""

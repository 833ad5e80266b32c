"""This benchmark compares us with Ollama and llama.cpp on the same GGUF file."""

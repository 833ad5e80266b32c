"""This package loads models from GGUF files, the format of llama.cpp and Ollama."""

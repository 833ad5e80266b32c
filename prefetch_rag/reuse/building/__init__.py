"""This package computes the KV of chunks, and stores it."""

"""This package keeps KV in a folder or behind a URL, and has its names, codecs and files."""

"""The KV folder: names, codecs and files."""

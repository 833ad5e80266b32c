"""This package works on a Ray cluster. Ray is an extra, and is imported only when it is used."""

"""This package takes a request from its prompt to its answer, behind the `Engine` facade."""

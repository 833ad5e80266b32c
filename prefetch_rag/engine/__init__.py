"""The way of a request, behind the `Engine` facade."""

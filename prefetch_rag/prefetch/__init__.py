"""This package fetches what a question's chunks lack, before and while the model writes."""

"""Rewrites of a model's graph, one to a file. `optimize.py` puts them in order."""

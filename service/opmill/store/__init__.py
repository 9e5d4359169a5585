"""The model store: a folder of `<name>/<version>/`, and the service's only state.

`catalog` reads it and `changes` writes it. The format is in docs/store.md.
"""

"""Shuffles dataframes and bags, and rechunks arrays, with plain tasks whose results the workers store.

``patches`` puts these in place of Dask's own. ``docs/shuffle.md`` explains the graphs.
"""

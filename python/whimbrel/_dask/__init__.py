"""Runs Dask's collections and graphs.

``default`` is imported by every client and executor, so it imports nothing of Dask. The other
modules are imported once Dask is in use.
"""

"""The extension module, built from python/src."""

__version__: str

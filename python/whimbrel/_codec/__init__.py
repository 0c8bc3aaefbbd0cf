"""The part of serialisation that is about Python: pickling, functions and exceptions.

The extension imports each module on first use, so plain data pays for none of them.
"""

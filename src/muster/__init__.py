"""Muster launches PyTorch training fast, ends it cleanly, and says why it failed.

The public surface is the `muster` command. Modules of this package are private and may move.
"""

__version__ = "0.1.0"

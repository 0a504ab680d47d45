"""Object stores and other URLs, through fsspec.

`objects.py` opens one file, and `transfer.py` copies whole files. `corpus.py` serves a corpus without copying its
tokens: `tokens.py` fetches them in blocks, which `block_cache.py` keeps for all processes of the host.
"""

"""Tokenizers and chat templates.

Every rank finds a tokenizer's files (`spec.py`), but only the workers of a build load them (`encoders.py`).
"""

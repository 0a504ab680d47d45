"""Tokenizers: finding one's files, which every rank does, and encoding with them, which only a builder does."""

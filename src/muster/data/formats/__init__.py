"""How rows are read from a file: JSON, CSV, Parquet, Arrow and text.

To add a format, write a subclass of `base.Reader` in a new file here, and list it in `registry.FORMATS`.
"""

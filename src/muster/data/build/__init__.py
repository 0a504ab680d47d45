"""Tokenize input files into corpora, in parallel and resumably. Start at `builder.py`.

Each input file is cut into *chunks* that can be read independently, and small files are grouped. Workers tokenize a
chunk or a group into one *shard* file, or into several if it is a stream that could not be cut. A lease tells other
workers that a shard is being made. When all shards exist, one process joins them in order.

Chunks and shards depend on the input alone. So any number of workers on any hosts produce the same bytes, and an
interrupted build loses only the shards that were in progress.
"""

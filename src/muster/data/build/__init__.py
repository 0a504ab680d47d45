"""Tokenize input files into corpora, in parallel and resumably. Start at `builder.py`.

Each input file is cut into *chunks* that can be read independently. Workers tokenize a chunk into one *shard* file, or
into several if the chunk is a stream that could not be cut. A lease tells other workers that a shard is being made.
When all shards exist, one process concatenates them in order.

Chunks and shards depend on the input alone. So any number of workers on any hosts produce the same bytes, and an
interrupted build loses only the shards that were in progress.
"""

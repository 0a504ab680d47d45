"""`Loader`: shuffling, collation, prefetching and resuming, with the same batches on any world size."""

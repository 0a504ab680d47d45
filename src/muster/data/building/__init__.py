"""From files of rows to corpora.

The input is cut into pieces, and each piece into parts, in a way that depends on the input alone. Workers take parts
under leases and save each as a file. When all are there, one process joins them in order. So any number of workers on
any hosts give the same bytes, and an interrupted build lacks only the parts that were under way.
"""

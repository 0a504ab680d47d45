"""The cache in `$MUSTER_CACHE`, and the file operations that let processes on several hosts share it safely."""

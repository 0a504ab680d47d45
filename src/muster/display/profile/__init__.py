"""What `muster profile` prints and writes."""

"""Evidence in, verdict out. Nothing here does I/O, and nothing here guesses past the evidence."""

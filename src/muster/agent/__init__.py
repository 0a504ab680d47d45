"""Everything that runs on a host, and the vocabulary that it speaks. A host has only Python, so: no dependencies."""

"""What Muster's processes say to each other, and what a run stores. It uses only the standard library."""

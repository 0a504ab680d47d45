"""Turn the script's objects into named tensors, and back."""

"""Static analysis of the user's source code, for preflight and for the first warm start. None of that code is run."""

"""Linux plumbing that knows nothing of jobs. It uses only the standard library."""

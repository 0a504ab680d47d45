"""`--sync` and a task's `file_mounts`: listing files here, and bringing each host's copy of them up to date."""

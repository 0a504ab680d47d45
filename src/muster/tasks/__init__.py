"""SkyPilot-style task files: reading one, making a job of it, and running its scripts on a host."""

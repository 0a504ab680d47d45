"""What runs in the Python processes of a command, to hand each launch to Muster. See `muster/takeover/`."""

"""The rank's side of `muster.run`: it unpickles the call, makes it, and sends the outcome back. See `muster/api/`."""

"""The agent's side of warm start: libraries are imported once, and ranks are forked from that process."""

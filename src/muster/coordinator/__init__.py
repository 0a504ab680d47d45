"""The one process that reads all events and decides: a state machine, and the loop around it."""

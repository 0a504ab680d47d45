"""The one process that reads all events and makes every decision: a state machine, and the event loop around it."""

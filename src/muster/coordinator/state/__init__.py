"""The coordinator's decisions. Events and the time go in, actions come out, and nothing here does I/O."""

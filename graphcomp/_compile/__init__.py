"""`compile`: ties tracing, the compiler and the runtime together, and chooses a path for each call."""

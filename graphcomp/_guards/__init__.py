"""Guards: what a trace depends on, and the checks that tell whether a later call may reuse it."""

"""Fuse a decode step's linear layers with what comes before and after them, into one kernel each."""

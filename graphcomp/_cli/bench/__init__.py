"""The `graphcomp bench` commands, and how they measure."""

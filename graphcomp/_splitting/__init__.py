"""Cut a traced graph at its split ops, and prove what may be padded. The result is a `Program`."""

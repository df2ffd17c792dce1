"""What a trace depends on, and the checks that tell whether it stands for a later call."""

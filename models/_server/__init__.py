"""The HTTP server: a front end that handles all text, and the Engine in a process of its own."""

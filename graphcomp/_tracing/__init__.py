"""From a Python call to one graph with symbolic sizes."""

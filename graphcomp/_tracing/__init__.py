"""From a Python call to one graph, and to the checks that say when that graph stands for a later call."""

"""Trace a Python call into one FX graph with symbolic sizes."""

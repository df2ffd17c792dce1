"""Mixture-of-experts: routing, and the grouped products of the chosen experts."""

"""Decode several tokens for each read of the weights: a drafter proposes a tree, the model verifies it."""

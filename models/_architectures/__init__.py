"""The models that the Engine runs: the contract that each meets, our own decoder, and transformers'."""

"""Any transformers model as a `CausalLM`. No family is known by name. Importing these loads transformers."""

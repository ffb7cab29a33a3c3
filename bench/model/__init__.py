"""A training step of a whole transformers model: stock, compiled, and with each patch."""

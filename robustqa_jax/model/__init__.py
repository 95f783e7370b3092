"""The encoder, its span head and its checkpoints."""

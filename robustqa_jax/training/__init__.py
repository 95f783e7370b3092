"""The compiled training step, the training loop and checkpoints."""

"""Meta-learning on pytrees, independent of question answering."""

"""Metrics, confidence intervals and candidate selection. Imports no JAX."""

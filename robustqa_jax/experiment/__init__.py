"""Runs, sweeps and cross-validation: from a config to a run directory."""

"""Run directories, remote storage and caches."""

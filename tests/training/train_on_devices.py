"""Runs a JSON list of commands in one process, optionally as a host of a cluster."""

import json
import sys

from robustqa_jax.cli import main
from robustqa_jax.runtime import devices

if __name__ == "__main__":
    commands, cluster = map(json.loads, sys.argv[1:])
    if cluster:
        devices.initialize_distributed(*cluster)
    sys.exit(max(main.main(command) for command in commands))

"""The command line in a checkout. The installed command is `robustqa`."""

from robustqa_jax.cli.main import run

if __name__ == "__main__":
    run()

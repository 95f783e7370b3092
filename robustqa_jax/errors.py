"""Exceptions that the command line prints as one message, without a traceback."""


class UserError(Exception):
    """An error in the user's input or environment. The message names the cause."""


class DivergenceError(UserError):
    """Training produced a loss, a weight or an output that is not finite."""

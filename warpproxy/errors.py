"""Errors that an operator can fix."""


class WarpproxyError(Exception):
    """The message is one line that names the cause and the fix. It is shown with no traceback."""

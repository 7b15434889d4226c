"""Failures that are the launch's fault and not the program's."""


class LaunchError(Exception):
    """This launch cannot work. The message says why and what to try, and is shown without a stack."""


def explain(error: Exception) -> str:
    """Its message for a user: an OSError's without the "[Errno 98]", unless that would lose a file's name."""
    return (isinstance(error, OSError) and not error.filename and error.strerror) or str(error)

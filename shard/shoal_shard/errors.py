"""Failures that are the launch's fault and not the program's."""


class LaunchError(Exception):
    """This launch cannot work. The message says why and what to try, and is shown without a stack."""

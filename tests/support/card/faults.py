import traceback


class CardFault(RuntimeError):
    """Something that a real card would refuse, or would sooner or later get wrong."""


def call_site():
    """The innermost line that belongs neither to the card nor to torch or Triton."""
    for frame, line in traceback.walk_stack(None):
        path = frame.f_code.co_filename
        if not any(each in path for each in ("/support/card/", "/torch/", "/triton/", "/contextlib.py")):
            return f"{'/'.join(path.split('/')[-2:])}:{line}"
    return "an unknown line"

"""Holds every version of Triton's interpreter to the masks that the strictest one takes."""

import numpy as np


def require_boolean_masks(monkeypatch):
    """The interpreter spreads a comparison of scalars over a block as integers, which 3.9 refuses as a mask."""
    from triton.runtime.interpreter import interpreter_builder as builder

    def checked(access, place):
        def check(*arguments, **options):
            assert arguments[place].data.dtype == np.bool_, "a mask mixes a scalar with a block: use `if` or tl.where"
            return access(*arguments, **options)

        return check

    for name, place in (("create_masked_load", 1), ("create_masked_store", 2), ("create_atomic_rmw", 3)):
        monkeypatch.setattr(builder, name, checked(getattr(builder, name), place))

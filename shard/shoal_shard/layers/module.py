"""The base of every layer and model.

A step that no graph covers runs their Python between each two kernels, so its cost counts. For the same reason, a layer
calls the `forward` of the small ones inside it by name, which skips torch's search for hooks.
"""

from typing import Any

from torch import nn


class Module(nn.Module):
    """Torch hides parameters and inner modules behind `__getattr__`, which runs only after a lookup has failed.

    Here they are plain attributes too. So replace one only by assigning to it, and not with the likes of `to_empty`.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self.__dict__[name] = value

"""PopART's extension module, which has the names of `popart`."""

from popart import *  # noqa: F403
from popart import __all__ as __all__

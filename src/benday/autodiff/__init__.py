"""Reverse-mode differentiation: gradients are ordinary ops, added to the graph."""

from benday.autodiff.bodies import differentiate
from benday.autodiff.called import (
    BwdGraphInfo,
    CalledGraphGradOpHelper,
    CallsGraphs,
    ExpectedConnection,
    ExpectedConnectionType,
    GradInOutMapper,
    GradOpInType,
)
from benday.autodiff.gradients import grad, has_gradient
from benday.autodiff.pullback import Pullback

__all__ = [
    "BwdGraphInfo",
    "CalledGraphGradOpHelper",
    "CallsGraphs",
    "ExpectedConnection",
    "ExpectedConnectionType",
    "GradInOutMapper",
    "GradOpInType",
    "Pullback",
    "differentiate",
    "grad",
    "has_gradient",
]

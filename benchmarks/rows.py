"""What a row of the benchmark is, and the figures that it yields."""

from dataclasses import dataclass

ROWS = {}


@dataclass(frozen=True)
class Settings:
    threads: int
    quick: bool


@dataclass
class Figure:
    """One line of the results: measured values, and the score that is held to a target."""

    name: str
    unit: str
    values: dict[str, float]
    score: float | None = None
    at_least: float | None = None
    at_most: float | None = None
    flops: float | None = None
    """Arithmetic in one call, where the values are times."""

    @property
    def met(self):
        if self.at_least is not None:
            return self.score >= self.at_least
        return None if self.at_most is None else self.score <= self.at_most


def row(name, *arguments, **keywords):
    """Register a generator of figures. It is called with the name, the settings and the rest."""

    def register(measure):
        ROWS[name] = lambda settings: measure(name, settings, *arguments, **keywords)
        return measure

    return register


def speedup(name, seconds, at_least=None, unit="ms", flops=None):
    """Times, scored by how many times as fast as the fastest peer Benday is."""
    fastest_peer = min(time for engine, time in seconds.items() if engine != "Benday")
    scale = {"ms": 1e3, "us": 1e6}[unit]
    values = {engine: time * scale for engine, time in seconds.items()}
    return Figure(name, unit, values, fastest_peer / seconds["Benday"], at_least, flops=flops)


def cost(name, unit, values, at_most=None):
    """Two values, scored by the first as a multiple of the second."""
    first, second = values.values()
    return Figure(name, unit, values, first / second, at_most=at_most)


def amount(name, unit, value, at_most):
    """A value that is held to a limit of its own."""
    return Figure(name, unit, {"Benday": value}, value, at_most=at_most)

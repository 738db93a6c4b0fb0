"""Prints the coefficients of `cpu/codegen/maths.py`, lowest power first, with their errors."""

import math

import numpy as np


def nodes(low, high):
    return (low + high) / 2 + (high - low) / 2 * np.cos(np.linspace(0, np.pi, 2000))


def minimax(columns, wanted, weight):
    """Lawson's method: least squares that leans ever harder on the points of largest error."""
    lean = np.ones_like(wanted)
    for _ in range(300):
        rows = weight * np.sqrt(lean)
        matrix = columns * rows[:, None]
        norms = np.linalg.norm(matrix, axis=0)
        solution = np.linalg.lstsq(matrix / norms, wanted * rows, rcond=None)[0] / norms
        lean = lean * np.abs((columns @ solution - wanted) * weight) + 1e-30
        lean /= lean.sum()
    return solution


def fit(name, x, powers, wanted, scale):
    """Round one coefficient at a time to float32, and let the later ones make up for it."""
    found = []
    for first in range(len(powers)):
        columns = x[:, None] ** np.array(powers[first:])
        found.append(np.float32(minimax(columns, wanted, 1 / np.abs(scale))[0]))
        wanted = wanted - float(found[-1]) * columns[:, 0]
    print(f"{name} = ({', '.join(map(str, found))})  # {np.abs(wanted / scale).max():.1e}")


def fit_erf():
    """erf(x) = x P(x²) / Q(x²), as the linear problem x P - erf Q = 0 weighted by the last Q."""
    x = nodes(1e-4, 3.92)
    erf, powers = np.vectorize(math.erf)(x), x[:, None] ** np.arange(0, 12, 2)
    columns = np.hstack([x[:, None] * powers, -erf[:, None] * powers[:, 1:]])
    below = np.ones_like(x)
    for _ in range(5):
        found = np.float32([1, *minimax(columns, erf, 1 / (erf * below))[6:]])
        below = powers @ found
    fit("_ERF_ABOVE", x * x, range(6), erf * below / x, erf * below / x)
    print(f"_ERF_BELOW = ({', '.join(map(str, found))})")


def main():
    x = nodes(-0.3467, 0.3467)
    fit("_EXP", x, range(1, 6), np.expm1(x), np.exp(x))
    fit("_EXPM1", x, range(2, 7), np.expm1(x) - x, np.expm1(x))
    x = nodes(math.sqrt(0.5) - 1, math.sqrt(2) - 1)
    fit("_LOG", x, range(2, 10), np.log1p(x) - x, np.log1p(x))
    x = nodes(1e-4, 0.84)
    fit("_SIN", x, range(3, 9, 2), np.sin(x) - x, np.sin(x))
    fit("_COS", x, range(2, 10, 2), np.cos(x) - 1, np.cos(x))
    x = nodes(1e-4, 1)
    fit("_ATAN", x, range(3, 19, 2), np.arctan(x) - x, np.arctan(x))
    fit_erf()


if __name__ == "__main__":
    main()

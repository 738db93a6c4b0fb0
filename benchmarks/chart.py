"""Draws the speed-ups of a run: `python -m benchmarks.chart build/benchmarks.json CHART.svg`."""

import json
import sys
from html import escape
from pathlib import Path

LEFT, PLOT, TOP, STEP = 215, 400, 58, 24
LONGEST_BAR = 3.0
"""A longer bar is cut short, so that those near 1 can be told apart. Its label stays true."""


def speedups(document):
    for figure in document["figures"]:
        peers = {engine: time for engine, time in figure["values"].items() if engine != "Benday"}
        if figure["at_least"] is not None and "Benday" in figure["values"]:
            yield figure["name"], figure["score"], min(peers, key=peers.get)


def draw(document):
    bars, machine = list(speedups(document)), document["machine"]
    scale = PLOT / min(LONGEST_BAR, max(1.0, *(score for _, score, _ in bars)))
    width, bottom = LEFT + PLOT + 165, TOP + STEP * len(bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 28}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="22" font-size="15" font-weight="bold">'
        "Benday's speed as a multiple of the fastest peer's</text>",
        f'<text x="12" y="41" fill="#59636e">{escape(machine["processor"])}, '
        f"{machine['threads']} threads</text>",
    ]
    for index, (name, score, peer) in enumerate(bars):
        y, length = TOP + STEP * index, min(PLOT, score * scale)
        colour = "#2b6cb0" if score >= 1 else "#c05621"
        cut = "» " if score > LONGEST_BAR else ""
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length:.1f}" height="18" fill="{colour}"/>',
            f'<text x="{LEFT + max(length, scale) + 6:.1f}" y="{y + 14}">{cut}{score:.2f} '
            f'<tspan fill="#59636e">{escape(peer)}</tspan></text>',
        ]
    level = LEFT + scale
    parts += [
        f'<path d="M{level:.1f} {TOP - 6}V{bottom}" stroke="#1f2328" stroke-dasharray="3"/>',
        f'<text x="{level:.1f}" y="{bottom + 16}" text-anchor="middle">level</text>',
        "</svg>\n",
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(draw(json.loads(Path(sys.argv[1]).read_text())))

"""The statements of one Triton function."""

from __future__ import annotations

import ast
import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*")
_ASSIGNMENT = re.compile(r"([\w, ]+?) [-+*&|]?= (.*)")
_SHAPED = re.compile(r"tl\.(broadcast_to\(|full\(\(\d)")
_LONGEST_LINE = 100
_RESERVED = (
    "tl triton libdevice scratch failure step float range min max abs multiply integer_power ranks"
)


@dataclass
class _Statement:
    depth: int
    text: str
    name: str = ""
    """If it has one, `text` is that variable's value, and does nothing else."""
    movable: bool = False


class Writer:
    """Collects lines. A value that is used once moves to its use, and an unused one is dropped."""

    def __init__(self) -> None:
        self._statements: list[_Statement] = []
        self._depth = 1
        self._taken = set(_RESERVED.split())
        self._counts: Counter[str] = Counter()
        self._ranges: dict[str, frozenset[str]] = {}
        self._all_ranges: set[str] = set()
        self._known: dict[str, str] = {}
        self.helpers: dict[str, None] = {}
        """The text of the functions that it calls."""

    def name(self, hint: str) -> str:
        """One that no variable has yet."""
        name = hint
        while name in self._taken:
            self._counts[hint] += 1
            name = f"{hint}_{self._counts[hint]}"
        self._taken.add(name)
        return name

    def line(self, text: str) -> None:
        if assignment := _ASSIGNMENT.fullmatch(text):
            for name in _NAME.findall(assignment[1]):
                self._note(name, assignment[2])
        self._statements.append(_Statement(self._depth, text))

    def let(self, expression: str, hint: str = "value", *, movable: bool = False) -> str:
        """A new variable, which nothing may assign to again."""
        name = self.name(hint)
        self._note(name, expression)
        self._statements.append(_Statement(self._depth, expression, name, movable))
        return name

    def scalar(self, expression: str, hint: str) -> str:
        """`let` for the reduction of a whole block."""
        name = self.let(expression, hint, movable=True)
        self._ranges[name] = frozenset()
        return name

    def shared(self, expression: str, hint: str) -> str:
        """`let`, once for each expression. No variable in it may ever change."""
        if expression not in self._known:
            self._known[expression] = self.let(expression, hint, movable=True)
        return self._known[expression]

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        """The body of a `for`, `while`, `if` or `else`."""
        if header.startswith("for "):
            self._taken.add(header.split()[1])
        self._statements.append(_Statement(self._depth, header.removesuffix(":") + ":"))
        self._depth, known, count = self._depth + 1, dict(self._known), len(self._statements)
        yield
        if all(statement.name for statement in self._statements[count:]):
            self.line("pass")
        self._depth, self._known = self._depth - 1, known

    def ranges(self, expression: str) -> frozenset[str]:
        """The variables made with `tl.arange` that it may depend on. A scalar has none.

        A block of a given shape, such as one that is broadcast, may vary along any of them.
        """
        found = (self._ranges.get(name, ()) for name in _NAME.findall(expression))
        return frozenset().union(*found)

    def _note(self, name: str, expression: str) -> None:
        self._taken.add(name)
        if "tl.arange(" in expression:
            self._all_ranges.add(name)
            self._ranges[name] = frozenset([name])
        own = self._all_ranges if _SHAPED.search(expression) else set()
        self._ranges[name] = self.ranges(f"{name} {expression}") | own

    def body(self) -> str:
        uses: Counter[str] = Counter()
        needed: list[_Statement] = []
        for statement in reversed(self._statements):
            if not statement.name or uses[statement.name]:
                uses.update(_NAME.findall(statement.text))
                needed.append(statement)
        lines: list[str] = []
        waiting: dict[str, tuple[int, str]] = {}
        depth = 1
        for statement in reversed(needed):
            text, is_header = statement.text, statement.text.endswith(":")
            if is_header or statement.depth != depth:
                waiting.clear()
            for name in _NAME.findall(text):
                if name in waiting and len(text) + len(waiting[name][1]) < _LONGEST_LINE - 20:
                    position, value = waiting.pop(name)
                    text = f"({value})".join(re.split(rf"(?<![\w.]){name}\b", text))
                    lines[position] = ""
            if not is_header:
                text = ast.unparse(ast.parse(text)) or text
            if not statement.name:
                # It may assign to a variable that a waiting value has read.
                waiting.clear()
            elif statement.movable and uses[statement.name] == 1:
                waiting[statement.name] = len(lines), text
            depth, target = statement.depth, statement.name and f"{statement.name} = "
            lines.append(f"{'    ' * depth}{target}{text}\n")
        return "".join(lines) or "    pass\n"

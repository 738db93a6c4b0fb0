"""From the text of a pattern to its tree."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass
from typing import TypeAlias

from benday.errors import ModelError, UnsupportedError

_MOST_REPEATS, _DEEPEST = 1000, 100

# Each string lists the first and the last character of some ranges.
_POSIX = {
    "alnum": "09AZaz",
    "alpha": "AZaz",
    "ascii": "\0\x7f",
    "blank": "\t\t  ",
    "cntrl": "\0\x1f\x7f\x7f",
    "digit": "09",
    "graph": "!~",
    "lower": "az",
    "print": " ~",
    "punct": "!/:@[`{~",
    "space": "\t\r  ",
    "upper": "AZ",
    "word": "09AZ__az",
    "xdigit": "09AFaf",
}
_PERL = {"d": "09", "s": "\t\n\f\r  ", "w": _POSIX["word"]}
_CONTROLS = dict(zip("afnrtv", "\a\f\n\r\t\v"))
_CATEGORY = "C[cfos]?|L[lmotu]?|M[cen]?|N[dlo]?|P[cdefios]?|S[ckmo]?|Z[lps]?"


@dataclass(frozen=True)
class Characters:
    """Any one character of a set."""

    ranges: str = ""
    category: str = ""
    parts: tuple[Characters, ...] = ()
    negated: bool = False
    any_case: bool = False

    def __contains__(self, character: str) -> bool:
        cases = {character}
        # Only Turkish pairs the dotless i with I.
        if self.any_case and character != "\u0131":
            others = (character.lower(), character.upper(), character.upper().lower())
            cases.update(each for each in others if len(each) == 1)
        found = any(map(self._lists, cases)) or any(character in part for part in self.parts)
        return found != self.negated

    def _lists(self, character: str) -> bool:
        if self.category:
            category = unicodedata.category(character)
            return category != "Cn" and category.startswith(self.category)
        return any(a <= character <= b for a, b in zip(self.ranges[::2], self.ranges[1::2]))


@dataclass(frozen=True)
class Anchor:
    kind: str
    """The letter of its escape, or ^ and $ for the ends of a line."""


@dataclass(frozen=True)
class Series:
    parts: tuple[Tree, ...]


@dataclass(frozen=True)
class Choice:
    parts: tuple[Tree, ...]


@dataclass(frozen=True)
class Repeat:
    part: Tree
    least: int
    most: int | None


Tree: TypeAlias = Characters | Anchor | Series | Choice | Repeat


def parse(text: str) -> Tree:
    parser = _Parser(text)
    tree = parser.choice(0)
    if parser.take(r"\)"):
        raise parser.error("a parenthesis closes nothing")
    return tree


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._position = text, 0
        self._flags: set[str] = set()

    def error(self, reason: str) -> ModelError:
        return ModelError(
            f"the pattern {self._text!r:.80} is malformed at position {self._position}: {reason}",
            hint="write it in RE2's syntax, which has no lookaround and no backreference",
        )

    def _peek(self, expression: str) -> re.Match[str] | None:
        return re.compile(expression, re.DOTALL).match(self._text, self._position)

    def take(self, expression: str) -> re.Match[str] | None:
        if found := self._peek(expression):
            self._position = found.end()
        return found

    def choice(self, depth: int) -> Tree:
        if depth > _DEEPEST:
            raise self.error(f"groups are nested more than {_DEEPEST} deep")
        options = [self._series(depth)]
        while self.take(r"\|"):
            options.append(self._series(depth))
        return Choice(tuple(options))

    def _series(self, depth: int) -> Tree:
        parts: list[Tree] = []
        while not self._peek(r"[|)]|\Z"):
            if counts := self._counts():
                if not parts or self._counts():
                    raise self.error("a repetition has nothing to repeat")
                parts.append(Repeat(parts.pop(), *counts))
            elif quoted := self.take(r"\\Q(.*?)(?:\\E|\Z)"):
                parts += [self._set(each * 2) for each in quoted[1]]
            elif flags := self.take(r"\(\?([imsU]*)(?:-([imsU]+))?\)"):
                self._set_flags(flags)
            else:
                parts.append(self._group(depth) if self.take(r"\(") else self._atom())
        return Series(tuple(parts))

    def _counts(self) -> tuple[int, int | None] | None:
        """A lazy repetition matches the same texts, and only the longest match is ever wanted."""
        if sign := self.take(r"([*+?])\??"):
            return int(sign[1] == "+"), 1 if sign[1] == "?" else None
        if not (braces := self.take(r"\{([0-9]{1,9})(,([0-9]{1,9})?)?\}\??")):
            return None
        least = int(braces[1])
        most = int(braces[3]) if braces[3] else None if braces[2] else least
        if not least <= (least if most is None else most) <= _MOST_REPEATS:
            raise self.error(f"counts must ascend, to at most {_MOST_REPEATS}")
        return least, most

    def _set_flags(self, found: re.Match[str]) -> None:
        self._flags = (self._flags | set(found[1])) - set(found[2] or "")

    def _group(self, depth: int) -> Tree:
        outer = self._flags
        if flags := self.take(r"\?([imsU]*)(?:-([imsU]+))?:"):
            self._set_flags(flags)
        elif not self.take(r"\?P?<\w+>") and self._peek(r"\?"):
            raise self.error("RE2 has no such group")
        inner = self.choice(depth + 1)
        if not self.take(r"\)"):
            raise self.error("a parenthesis is not closed")
        self._flags = outer
        return inner

    def _set(self, ranges: str, negated: bool = False, category: str = "") -> Characters:
        return Characters(ranges, category, (), negated, "i" in self._flags)

    def _atom(self) -> Tree:
        if self.take(r"\."):
            return Characters("" if "s" in self._flags else "\n\n", negated=True)
        if end := self.take(r"[$^]"):
            return Anchor(end[0] if "m" in self._flags else "A" if end[0] == "^" else "z")
        if escape := self.take(r"\\([AzbB])"):
            return Anchor(escape[1])
        if bracket := self.take(r"\[(\^?)"):
            return self._bracketed(bool(bracket[1]))
        return self._named_set() or self._set(self._character() * 2)

    def _bracketed(self, negated: bool) -> Characters:
        parts: list[Characters] = []
        while not (parts and self.take(r"\]")):
            if posix := self.take(r"\[:(\^?)(\w*):\]"):
                if posix[2] not in _POSIX:
                    raise self.error(f"there is no class {posix[0]}")
                parts.append(self._set(_POSIX[posix[2]], bool(posix[1])))
            elif named := self._named_set():
                parts.append(named)
            else:
                first = self._character()
                last = self._character() if self.take(r"-(?!\])") else first
                if last < first:
                    raise self.error("a range runs backwards")
                parts.append(self._set(first + last))
        return Characters(parts=tuple(parts), negated=negated)

    def _named_set(self) -> Characters | None:
        if perl := self.take(r"\\([dswDSW])"):
            return self._set(_PERL[perl[1].lower()], perl[1].isupper())
        if not (found := self.take(r"\\([pP])(?:\{(\^?)(\w+)\}|(\w))")):
            return None
        name, negated = found[3] or found[4], (found[1] == "P") != bool(found[2])
        if name == "Any":
            return Characters(negated=not negated)
        if not re.fullmatch(_CATEGORY, name):
            raise UnsupportedError(
                f"{found[0]} is no general category of Unicode, and scripts are not supported",
                hint=r"list the characters as a range, such as [\x{370}-\x{3ff}]",
            )
        return self._set("", negated, name)

    def _character(self) -> str:
        if plain := self.take(r"([^\\])|\\([\x00-/:-@\[-`{-\x7f])"):
            return plain[1] or plain[2]
        if control := self.take(r"\\([afnrtv])"):
            return _CONTROLS[control[1]]
        if octal := self.take(r"\\(0[0-7]{0,2}|[1-7][0-7]{1,2})"):
            return chr(int(octal[1], 8))
        digits = self.take(r"\\x(?:([0-9A-Fa-f]{2})|\{([0-9A-Fa-f]+)\})")
        if digits and (code := int(digits[1] or digits[2], 16)) <= 0x10FFFF:
            return chr(code)
        raise self.error("it ends too early" if self._peek(r"\\?\Z") else "an escape is unknown")

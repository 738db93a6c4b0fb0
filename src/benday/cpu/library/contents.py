"""What a library is made from, and its making: the archive, and the weights file's header."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from benday.cpu import jit
from benday.cpu.library import abi, functions
from benday.cpu.library.archive import archive
from benday.cpu.library.binding import OPERATIONS
from benday.cpu.library.processors import Processor
from benday.cpu.library.recording import UnbuiltCode
from benday.cpu.library.records import encoded
from benday.ir.types import Array, Bytes, DType
from benday.memory.executable import Executable
from benday.memory.weights_file import WeightsFile


class Tensor(NamedTuple):
    """One that a program reads or writes. `position` is in a session's table of tensors."""

    position: int
    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] = ()


class Variant(NamedTuple):
    """A program, with the position of each input and output, and its weights by their keys."""

    executable: Executable
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    weights: Sequence[tuple[str, Bytes]]


class Entry(NamedTuple):
    """`inputs` and `outputs` are the caller's. `advice` is for sizes that no variant serves."""

    inputs: Sequence[Tensor] = ()
    outputs: Sequence[Tensor] = ()
    variants: Sequence[Variant] = ()
    advice: str = ""
    example: Sequence[Sequence[int]] = ()
    """Shapes of the inputs that it serves."""
    paddings: Sequence[Mapping[str, Any]] = ()
    """The fields of each `abi.Padding`."""


@dataclass
class Contents:
    entries: dict[abi.Purpose, Entry]
    variables: Mapping[str, Array]
    pairs: Sequence[Mapping[str, Any]] = ()
    """The fields of each `abi.Pair`."""
    no_state: str = ""
    """Why it has no state, though the names of some inputs and outputs pair them."""
    seed: int | None = None
    draw: int = 0
    scale: float = 1
    accumulate: int = 1
    phase: str | None = None
    """The variable that counts the steps since the last update."""
    facts: Mapping[str, Any] = field(default_factory=dict)

    @property
    def parts(self) -> functions.Parts:
        return functions.Parts(
            *(x in self.entries for x in (abi.Purpose.RUN_STATE, abi.Purpose.STEP))
        )

    @property
    def variants(self) -> Iterator[Variant]:
        return (variant for entry in self.entries.values() for variant in entry.variants)


class Library:
    def __init__(self, name: str, contents: Contents, processor: Processor) -> None:
        self._contents = contents
        codes: list[UnbuiltCode] = [variant.executable.code for variant in contents.variants]
        kernels = list(dict.fromkeys(routine for code in codes for routine in code.routines))
        weights = {key: data for variant in contents.variants for key, data in variant.weights}
        self.weights = WeightsFile(list(weights.values()), contents.variables, contents.facts)
        targets = [
            *(("routine", kernel.name) for kernel in kernels),
            *(("weight", key) for key in weights),
            *(("variable", variable) for variable in contents.variables),
        ]
        self._targets = {target: number for number, target in enumerate(targets, 1)}
        """Positions among a session's addresses."""
        model = self._model(len(kernels))
        # Equal programs read equal files, whatever the processor's name and the draws so far.
        layout = encoded(abi.Model, model | {"header": [], "seed": 0, "draw": 0})
        self.header = self.weights.header(layout + repr([x.name for x in kernels]).encode())

        lister = functions.lister(name, kernels)
        described = encoded(abi.Model, model | {"header": self.header})
        public = functions.public_functions(name, described, processor, lister, contents.parts)
        objects = {}
        for file, routines, target, more in (
            ("runtime.o", public, processor.baseline, processor.machine_code),
            ("kernels.o", [lister], processor.target, ""),
        ):
            names = [routine.name for routine in routines]
            objects[file] = jit.linked_object(routines, target, names, more), names
        self.archive = archive(objects)

    def _model(self, routines: int) -> dict[str, Any]:
        contents, file = self._contents, self.weights
        executables = [variant.executable for variant in contents.variants]
        entries = [contents.entries.get(purpose, Entry()) for purpose in abi.Purpose]
        groups: list[Variant | Entry] = [*contents.variants, *entries]
        positions = [x.position for group in groups for x in (*group.inputs, *group.outputs)]
        positions += [pair[side] for pair in contents.pairs for side in ("input", "output")]
        steps = entries[abi.Purpose.STEP].variants
        return {
            "variables_start": file.variables_start,
            "weights": file.weights,
            "variables": file.variables,
            "routines": routines,
            "tensors": max(*positions, len(abi.Hidden)) + 1,
            "registers": max(len(x.formulas.registers) for x in executables),
            "formulas": max(len(x.formulas.results) for x in executables),
            "buffers": max(len(x.sizes) for x in executables),
            "table": max(len(x.code.table.table) for x in executables),
            "seeded": contents.seed is not None,
            "seed": contents.seed or 0,
            "draw": contents.draw,
            "scale": np.float64(contents.scale).view(np.int64),
            "accumulate": contents.accumulate,
            "phase": dict(zip(contents.variables, file.variables)).get(contents.phase or "", 0),
            "loss_bytes": steps[0].outputs[0].dtype.itemsize if steps else 0,
            "entries": list(map(self._entry, entries)),
            "pairs": contents.pairs,
        }

    def _entry(self, entry: Entry) -> dict[str, Any]:
        given = {tensor.position for tensor in entry.outputs}
        read = {tensor.position for variant in entry.variants for tensor in variant.inputs}
        sizes = {
            tensor.position
            for variant in entry.variants
            for tensor, record in zip(variant.inputs, variant.executable.inputs)
            if record.holds_sizes
        }
        roles = {"is_output": given, "is_read": read, "holds_sizes": sizes}

        def port(tensor: Tensor) -> dict[str, Any]:
            return _port(tensor) | {role: tensor.position in x for role, x in roles.items()}

        return {
            "inputs": list(map(port, entry.inputs)),
            "outputs": list(map(port, entry.outputs)),
            "programs": [self._program(variant, given) for variant in entry.variants],
            "advice": entry.advice,
            "paddings": entry.paddings,
        }

    def _program(self, variant: Variant, given: set[int]) -> dict[str, Any]:
        executable, formulas = variant.executable, variant.executable.formulas
        code = executable.code.table
        targets = [
            0,
            *(self._targets["routine", name] for name in code.routines),
            *(self._targets["weight", key] for key, _ in variant.weights),
            *(self._targets["variable", name] for name in executable.variables),
        ]
        examples = executable.example_inputs()
        inputs = [
            {"rank": record.rank, "sizes": examples[record.name].size * record.holds_sizes}
            for record in executable.inputs
        ]
        # The scalars from which it draws come last, and add nothing to what the formulas are given.
        inputs += [{"rank": 0, "sizes": 0}] * (len(variant.inputs) - len(inputs))
        return {
            "inputs": [_port(x) | more for x, more in zip(variant.inputs, inputs, strict=True)],
            "outputs": [
                _port(x) | {"shape": record.shape, "owned": x.position not in given}
                for x, record in zip(variant.outputs, executable.outputs, strict=True)
            ],
            "registers": formulas.registers,
            "instructions": [
                {
                    "result": result,
                    "operation": OPERATIONS.index(name),
                    "left": left,
                    "right": right,
                }
                for result, name, left, right in formulas.instructions
            ],
            "results": formulas.results,
            "sizes": executable.sizes,
            "stackings": [
                {"buffers": [{"buffer": buffer, "below": below} for buffer, below in stacking]}
                for stacking in executable.stackings
            ],
            "table": [
                {
                    "value": value,
                    "slot": slot,
                    "formula": formula,
                    "buffer": buffer,
                    "target": targets[address],
                }
                for (value, slot), formula, buffer, address in zip(
                    code.table, code.formula_of, code.buffer_of, code.address_of, strict=True
                )
            ],
            "kernels": [
                {
                    "checks": [
                        {"of_index": x.message is None, "message": x.place + (x.message or "")}
                        for x in kernel.checks
                    ]
                }
                for kernel in executable.kernels
            ],
            "slots": code.slots,
            "most_arguments": code.most_arguments,
            "scratches": code.scratches,
            "works": code.works,
        }


def _port(tensor: Tensor) -> dict[str, Any]:
    return {
        "tensor": tensor.position,
        "itemsize": tensor.dtype.itemsize,
        "name": tensor.name,
        "declared": str(list(tensor.shape)),
        "shape": [size if isinstance(size, int) else abi.OPEN for size in tensor.shape],
    }

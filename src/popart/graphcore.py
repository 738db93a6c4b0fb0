"""`builder.aiGraphcore`: the functions that add nodes of the domain ai.graphcore."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from popart.enums import DataType, InitType, ReductionType, ScatterReduction
from popart.errors import popart_exception
from popart.lowerings import input_counts
from popart.models import GRAPHCORE
from popart.settings import CommGroup

if TYPE_CHECKING:
    from popart.builder import Builder

Ids: TypeAlias = Sequence[str]

OUTPUT_COUNTS = {
    "Abort": 0,
    "BatchNormalization": 5,
    **dict.fromkeys(("Ctc", "LSTM", "ReduceMedian", "Sort", "SplineBasis"), 2),
    **dict.fromkeys(("CtcBeamSearchDecoder", "GroupNormalization"), 3),
}
"""Of the operators that do not have one output."""

_NEEDED = inspect.Parameter.empty
_MEAN, _SUM = ReductionType.Mean, ScatterReduction.Sum


def _integers(values: Sequence[int]) -> list[int]:
    return [int(value) for value in values]


def _floats(values: Sequence[float]) -> list[float]:
    return [float(value) for value in values]


def _reduction(given: ReductionType) -> str:
    return ("Sum", "Mean", "None")[ReductionType(given)]


def _scatter_reduction(given: ScatterReduction) -> str:
    return ("sum", "max", "min", "mul", "none")[ScatterReduction(given)]


def _group(given: CommGroup) -> list[int]:
    return [int(given.type), given.replicaGroupSize]


def _strides(given: Sequence[int]) -> list[int]:
    if 0 in given:
        raise popart_exception(f"the strides of Subsample cannot be 0, as in {list(given)}")
    return _integers(given)


_ATTRIBUTE_NAMES = {
    "outputFullSequence": "output_full_sequence",
    "collectiveOperator": "__collectiveOperator",
    "commGroup": "__collectiveCommGroup",
}


def _method(op_type: str, *, listed: bool = False, **stated: Any) -> Any:
    """`name(args, <stated>, debugContext="")`. Each parameter is `convert` or `(convert, default)`.

    The result is the first output's id, or if they are `listed` a list of all.
    """
    pairs = {key: each if type(each) is tuple else (each, _NEEDED) for key, each in stated.items()}
    defaults = {key: default for key, (_, default) in pairs.items()}
    defaults = {"self": _NEEDED, "args": _NEEDED, **defaults, "debugContext": ""}
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [inspect.Parameter(key, kind, default=default) for key, default in defaults.items()]
    )

    def add(*arguments: Any, **keywords: Any) -> Any:
        if "lambda" in keywords:
            keywords["lambda_"] = keywords.pop("lambda")
        given = defaults | signature.bind(*arguments, **keywords).arguments
        attributes = {
            _ATTRIBUTE_NAMES.get(key, key.rstrip("_")): convert(given[key])
            for key, (convert, _) in pairs.items()
            if given[key] is not None
        }
        count = attributes.pop("num_outputs", OUTPUT_COUNTS.get(op_type, 1))
        made = given["self"]._add(op_type, given["args"], count, attributes, given["debugContext"])
        return made if listed else next(iter(made), None)

    add.__signature__ = signature  # type: ignore[attr-defined]
    return add


_WINDOW: dict[str, Any] = {"axes": _integers, "sizes": _integers}
_SCATTER: dict[str, Any] = {
    "axis_size": int,
    "axis": (int, -1),
    "reduction": (_scatter_reduction, _SUM),
}
_COLLECTIVE: dict[str, Any] = {"collectiveOperator": (int, None), "commGroup": (_group, None)}
_VALUES_PER_AXIS = {"dilations": 1, "inDilations": 1, "strides": 1, "pads": 2, "outPads": 2}
_CTC: dict[str, Any] = {
    "reduction": (_reduction, _MEAN),
    "blank": (int, 0),
    "outDataType": (str, "UNDEFINED"),
    "zeroInfinity": (int, False),
}


class AiGraphcoreOpset1:
    version = 1

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AiGraphcoreOpset1) and other._builder is self._builder

    identityloss = _method("IdentityLoss", reduction=(_reduction, _MEAN))
    l1loss = _method("L1", lambda_=float, reduction=(_reduction, _MEAN))
    nllloss = _method(
        "Nll",
        reduction=(_reduction, _MEAN),
        ignoreIndex=(int, None),
        inputIsLogProbability=(int, False),
    )
    ctcloss, _ctcloss = _method("Ctc", **_CTC), _method("Ctc", listed=True, **_CTC)
    ctcbeamsearchdecoder = _method(
        "CtcBeamSearchDecoder",
        listed=True,
        blank=(int, 0),
        beam_width=(int, 100),
        top_paths=(int, 1),
    )

    scale = _method("Scale", scale=float)
    scaledadd = _method("ScaledAdd", scale0=(float, 1.0), scale1=(float, 1.0))
    log1p, expm1, atan2 = _method("Log1p"), _method("Expm1"), _method("Atan2")
    gelu, geluerf, swish = _method("Gelu"), _method("GeluErf"), _method("Swish")
    fmod, remainder = _method("Fmod"), _method("Remainder")
    incrementmod = _method("IncrementMod", increment=float, modulus=float)
    round, nearbyint = _method("Round"), _method("NearbyInt")
    bitwiseand, bitwiseor = _method("BitwiseAnd"), _method("BitwiseOr")
    bitwisexor, bitwisexnor = _method("BitwiseXor"), _method("BitwiseXnor")
    bitwisenot = _method("BitwiseNot")
    detach, nop = _method("Detach"), _method("Nop")
    tensorremap = _method("TensorRemap", remap_type=(int, 0))
    copyvarupdate, abort = _method("CopyVarUpdate"), _method("Abort")

    dynamicslice = _method("DynamicSlice", **_WINDOW, noOverlap=(int, 0))
    dynamicupdate = _method("DynamicUpdate", **_WINDOW, noOverlap=(int, 0))
    dynamicadd, dynamiczero = _method("DynamicAdd", **_WINDOW), _method("DynamicZero", **_WINDOW)
    sequenceslice = _method("SequenceSlice", zeroUnused=(int, 0))
    scatterreduce = _method("ScatterReduce", **_SCATTER, enable_index_broadcast=(int, 1))
    groupedscatterreduce = _method(
        "ScatterReduce", **_SCATTER, group_size=(int, 1), enable_index_broadcast=(int, 1)
    )
    groupedgather = _method("GroupedGather", axis=(int, 0), group_size=(int, 1))
    slice = _method("Slice", ends=_integers, starts=_integers, axes=(_integers, ()))
    reverse = _method("Reverse", dimensions=_integers)
    subsample = _method("Subsample", strides=_strides)
    depthtospace = _method("DepthToSpace", blocksize=int, mode=(str, "DCR"))
    reducemedian = _method("ReduceMedian", listed=True, axes=(_integers, None), keepdims=(int, 1))
    sort = _method("Sort", listed=True, axis=(int, -1), descending=(int, 0), stable=(int, 0))
    bucketize = _method("Bucketize", right=(int, 0))

    groupnormalization = _method(
        "GroupNormalization", listed=True, num_groups=int, epsilon=(float, 1e-5)
    )
    batchnormalization = _method(
        "BatchNormalization",
        listed=True,
        num_outputs=int,
        epsilon=(float, 1e-5),
        momentum=(float, 0.9),
    )
    shapeddropout = _method("ShapedDropout", shape=_integers, ratio=(float, 0.5))
    lstm = _method("LSTM", listed=True, outputFullSequence=(int, 1))
    normalize_image = _method("NormalizeImage", scale=(float, 1.0))
    splinebasis = _method("SplineBasis", listed=True, degree=(int, 1))
    splineweighting = _method("SplineWeighting")

    replicatedallreduce = _method("ReplicatedAllReduce", **_COLLECTIVE)
    replicatedreducescatter = _method("ReplicatedReduceScatter", **_COLLECTIVE)

    def reshape(self, args: str, shape: Sequence[int], debugContext: Any = "") -> str:
        inputs = [args] if isinstance(args, str) else args
        return self._add("Reshape", inputs, 1, {"shape": _integers(shape)}, debugContext)[0]

    def init(
        self,
        shape: Sequence[int],
        data_type: DataType,
        init_type: InitType,
        batch_axis: Any = -1,
        debugContext: Any = "",
    ) -> str:
        if not hasattr(batch_axis, "__index__"):
            batch_axis, debugContext = -1, batch_axis
        attributes = {
            "shape": _integers(shape),
            "data_type": int(data_type),
            "tensor_type": 0,
            "init_type": int(init_type),
            "batch_axis": int(batch_axis),
        }
        return self._add("Init", [], 1, attributes, debugContext)[0]

    def printtensor(
        self,
        args: Ids,
        print_gradient: int = 1,
        debugContext: Any = "",
        title: str = "",
        summariseThreshold: int = 1000,
        edgeItems: int = 3,
        maxLineWidth: int = 75,
        digits: int = 8,
        floatFormat: int = 0,
        separator: str = " ",
        openBracket: str = "[",
        closeBracket: str = "]",
    ) -> str:
        attributes = {
            "print_gradient": int(print_gradient),
            "title": title,
            "summariseThreshold": summariseThreshold,
            "edgeItems": edgeItems,
            "maxLineWidth": maxLineWidth,
            "digits": digits,
            "floatFormat": int(floatFormat),
            "separator": separator,
            "openBracket": openBracket,
            "closeBracket": closeBracket,
        }
        return self._add("PrintTensor", args, 1, attributes, debugContext)[0]

    def call(
        self, args: Ids, num_outputs: int, callee: Builder, debugName: Any = "", **named: Any
    ) -> list[str]:
        graph = callee._inner.graph
        for what, count, declared in (
            ("inputs", len(args), graph.input),
            ("outputs", num_outputs, graph.output),
        ):
            if count != len(declared):
                raise popart_exception(
                    f"the Call has {count} {what}, but graph {graph.name!r} has {len(declared)}"
                )
        name = named.pop("debugContext", debugName)
        if named:
            raise TypeError(f"call takes no {sorted(named)}")
        return self._add("Call", args, num_outputs, {"callee": graph}, name)

    def packedDataBlock(
        self,
        args: Ids,
        maxSequenceLengths: Sequence[int],
        resultSize: int,
        callbackBatchSize: int,
        callback: Builder,
        debugContext: Any = "",
    ) -> str:
        attributes = {
            "maxSequenceLengths": _integers(maxSequenceLengths),
            "resultSize": int(resultSize),
            "callbackBatchSize": int(callbackBatchSize),
            "callback": callback._inner.graph,
        }
        return self._add("PackedDataBlock", args, 1, attributes, debugContext)[0]

    def multiconv(
        self,
        args: Sequence[Ids],
        dilations: Sequence[Sequence[int]] = (),
        inDilations: Sequence[Sequence[int]] = (),
        pads: Sequence[Sequence[int]] = (),
        outPads: Sequence[Sequence[int]] = (),
        strides: Sequence[Sequence[int]] = (),
        availableMemoryProportions: Sequence[float] = (),
        partialsTypes: Sequence[str] = (),
        planType: str | None = None,
        perConvReservedTiles: int | None = None,
        cycleBackOff: float | None = None,
        enableConvDithering: Sequence[int] = (),
        debugContext: Any = "",
    ) -> list[str]:
        def flat(lists: Sequence[Sequence[int]]) -> list[int]:
            return [int(value) for each in lists for value in each]

        for_each: dict[str, tuple[Any, Callable[[Any], Any]]] = {
            "dilations": (dilations, flat),
            "inDilations": (inDilations, flat),
            "pads": (pads, flat),
            "outPads": (outPads, flat),
            "strides": (strides, flat),
            "__available_memory_proportion": (availableMemoryProportions, _floats),
            "__partials_type": (partialsTypes, list),
            "__enable_conv_dithering": (enableConvDithering, _integers),
        }
        if not args:
            raise popart_exception("MultiConv needs at least one convolution")
        for name, (given, _) in for_each.items():
            if len(given) not in (0, len(args)):
                raise popart_exception(
                    f"MultiConv has {len(args)} convolutions but {len(given)} {name}"
                )
        attributes = {name: convert(given) or None for name, (given, convert) in for_each.items()}
        attributes |= {
            "numConvs": len(args),
            "planType": planType,
            "perConvReservedTiles": perConvReservedTiles,
            "cycleBackOff": cycleBackOff,
        }
        groups = [self._builder._operands("a convolution", each, 2, 3) for each in args]
        for index, (x, *_) in enumerate(groups):
            spatial = len(self._builder.getTensorShape(x)) - 2
            for name, per_axis in _VALUES_PER_AXIS.items():
                for entry in for_each[name][0][index : index + 1]:
                    if spatial > 0 and len(entry) != per_axis * spatial:
                        raise popart_exception(
                            f"convolution {index} of MultiConv has {spatial} spatial axes, so it "
                            f"needs {per_axis * spatial} {name}, not {list(entry)}"
                        )
        inputs = [name for group in groups for name in (*group, "")[:3]]
        return self._add("MultiConv", inputs, len(args), attributes, debugContext)

    def _add(
        self, op_type: str, args: Ids, count: int, attributes: dict[str, Any], name: Any
    ) -> list[str]:
        inputs = self._builder._operands(op_type, args, *input_counts(op_type))
        return self._builder._add(GRAPHCORE, op_type, inputs, count, attributes, name)

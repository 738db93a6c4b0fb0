"""What a model is to learn from the data that a user has given."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import benday
from benday.tools.data import language, texts
from benday.tools.data.features import feature_array, feature_columns
from benday.tools.data.formats import kind_of, read_table
from benday.tools.data.numbers import is_number
from benday.tools.data.reading import Reading, beside, listed, read_settings
from benday.tools.data.table import Table
from benday.tools.data.targets import CROSS_ENTROPY, Targets, class_targets, table_targets
from benday.tools.feeds import Array, read_arrays, with_small_types
from benday.tools.models import CLASSES, FEATURES, PREPROCESSOR, Model

LOSSES = {
    "cross-entropy": "CrossEntropy",
    "binary-cross-entropy": "BinaryCrossEntropy",
    "mse": "MeanSquaredError",
    "l1": "L1",
}

_USUAL_TARGETS = ("label", "labels", "target", "class")
_OF_TABLES = ("targets", "classes", "encoding", "decimal", "skip_incomplete")
_LANGUAGE_BATCH = 8
_PRETRAINED_RATE = 1e-4


@dataclass
class Task:
    datasets: Sequence[Any]
    """For `fit`: the one to train on, and perhaps one to validate with."""
    rows: int
    loss: str
    """The name of its class if there is a target, and else of a tensor."""
    target: str | None
    width: int | None = None
    """Of the prediction that the target calls for."""
    is_per_row: bool = True
    """Whether a row is known to have one target, and not one at each position."""
    shift: int = 0
    pad: Mapping[str, int] | None = None
    batch_size: int | None = None
    rate: float | None = None
    """One at which all the weights of a pretrained model can be trained."""
    metadata: dict[str, Any] = field(default_factory=dict)
    description: str | None = None

    def head_width(self) -> int:
        if self.width is None:
            raise benday.InputError(
                "the data does not say how many outputs a new head needs",
                hint="give a loss with a target, and for classes, labels that are integers",
            )
        return self.width

    def loss_on(self, predictions: Sequence[str]) -> Any:
        if self.target is None:
            return self.loss
        prediction = _only("prediction", predictions)
        shift = {"shift": self.shift} if self.shift else {}
        return getattr(benday, self.loss)(prediction, self.target, **shift)


def read_task(
    paths: Sequence[Path], loss: str | None, model: Model, new_head: bool, reading: Reading
) -> Task:
    """`paths` are those of the data and, if it has one, of the validation's."""
    kinds = [kind_of(path) for path in paths]
    if kinds[0] != kinds[-1]:
        raise benday.InputError(
            f"the data is {kinds[0]}, but {str(paths[-1])!r} is {kinds[-1]}",
            hint="validate with data of the same kind",
        )
    loss = loss and loss_class(loss)
    if kinds[0] == "arrays":
        return _of_arrays(paths, loss, model, reading)
    if kinds[0] == "images":
        return _of_images(paths, loss, model, new_head, reading)
    if len(reading.texts) > 2:
        raise benday.InputError("--text names one column, or the two of a pair", "join the others")
    usual = [*_USUAL_TARGETS, *model.inputs, *(name for form in language.FORMS for name in form)]
    tables = [read_table(path, usual, reading) for path in paths]
    if model.predicts_tokens and not (reading.targets or new_head):
        return _of_language(tables, loss, model, reading)
    if reading.texts or "input_ids" in model.inputs:
        return _of_texts(tables, loss, model, new_head, reading)
    return _of_features(tables, loss, model, new_head, reading)


def loss_class(name: str) -> str:
    """Any other name is a tensor's."""

    def plain(spelling: str) -> str:
        return spelling.lower().replace("-", "").replace("_", "")

    spellings = {plain(each): kind for short, kind in LOSSES.items() for each in (short, kind)}
    return spellings.get(plain(name), name)


def _only(role: str, names: Sequence[str]) -> str:
    if len(names) != 1:
        raise benday.InputError(
            f"the loss needs one {role}, but the candidates are {list(names)}",
            hint=f"name it with --{role}" if names else "add an array of targets to the data",
        )
    return names[0]


def _not_in_model(loss: str, targets: Sequence[str]) -> benday.Error:
    return benday.InputError(
        f"the data's {list(targets)} are no inputs, so {loss!r} cannot be a loss in the model",
        hint=f"to compare with a target, use one of {', '.join(LOSSES)}",
    )


def _of_arrays(paths: Sequence[Path], loss: str | None, model: Model, reading: Reading) -> Task:
    reading.allow("arrays", "targets", "classes")
    named = reading.targets[-1:]
    arrays = _named_arrays(paths[0], model, {*model.fed, *named} if named else None)
    datasets = [arrays, *(_named_arrays(x, model, {*model.fed, *arrays}) for x in paths[1:])]
    rows = next((len(array) for array in arrays.values() if array.ndim), 1)
    targets = named or [name for name in arrays if name not in model.fed]
    if loss is None:
        raise benday.InputError(
            "arrays do not say what the loss is", f"give --loss {', '.join(LOSSES)}, or a tensor"
        )
    if loss not in LOSSES.values():
        if targets:
            raise _not_in_model(loss, targets)
        return Task(datasets, rows, loss, None)
    task = Task(datasets, rows, loss, _only("target", targets), is_per_row=False)
    if (values := arrays.get(targets[0])) is not None and values.size:
        task.is_per_row = values.ndim == 1
        if loss != CROSS_ENTROPY:
            task.width = values.shape[-1] if values.ndim > 1 else 1
        elif values.dtype.kind in "iu":
            task.width = len(reading.classes) or int(values.max()) + 1
    if targets[0] in model.outputs.keys() - model.fed and values is not None:
        # The loss would compare the model's output of this name with itself.
        task.target = _target_name(model)
        task.datasets = [
            {task.target if name == targets[0] else name: x for name, x in each.items()}
            for each in datasets
        ]
    if reading.classes:
        task.metadata[CLASSES] = list(reading.classes)
    return task


def _named_arrays(path: Path, model: Model, only: Collection[str] | None) -> dict[str, Array]:
    arrays = read_arrays(path, only)
    if not isinstance(arrays, dict):
        raise benday.InputError(
            f"{str(path)!r} holds one array without a name",
            hint="save the inputs and the target by name, as in numpy.savez(FILE, x=x, labels=y)",
        )
    return with_small_types(arrays, list(model.inputs.values()))


def _target_name(model: Model) -> str:
    """A loss would read a tensor of the model that had this name."""
    return "targets" if "labels" in model.outputs else "labels"


def _supervised(datasets: Sequence[Any], targets: Targets, model: Model, source: str) -> Task:
    rows = len(targets.values[0])
    task = Task(datasets, rows, targets.loss, _target_name(model), targets.width)
    task.description = f"{rows} {source}, by {targets.loss}"
    if targets.classes:
        task.metadata[CLASSES] = list(targets.classes)
        task.description += f" over {listed(targets.classes)}"
    return task


def _of_images(
    paths: Sequence[Path], loss: str | None, model: Model, new_head: bool, reading: Reading
) -> Task:
    from benday.tools.data import images

    reading.allow("images", "classes", "image_size", "mean", "std")
    if len(model.inputs) != 1:
        raise benday.InputError(
            f"images fill one input, but the model has {listed(list(model.inputs))}",
            hint="fix the others with Builder.fix_input, or give arrays in a .npz file",
        )
    (port,) = model.inputs.values()
    settings = model.recorded(PREPROCESSOR, dict) or read_settings(
        beside(model.path, "preprocessor_config.json")
    )
    preprocessor = images.preprocessor_for(port, settings, reading)
    files, labels = zip(*(images.list_images(path, reading.notes) for path in paths))
    targets = class_targets(labels, loss, model, new_head, reading)
    datasets = [
        images.ImageRows(each, preprocessor, port.name, {_target_name(model): values})
        for each, values in zip(files, targets.values)
    ]
    task = _supervised(datasets, targets, model, "images")
    task.rate, task.metadata[PREPROCESSOR] = _PRETRAINED_RATE, preprocessor.settings()
    return task


def _of_language(tables: Sequence[Table], loss: str | None, model: Model, reading: Reading) -> Task:
    if loss not in (None, CROSS_ENTROPY):
        raise benday.InputError(f"{loss} is no loss for a language model", "leave --loss out")
    reading.allow("a language model's texts", "texts", "encoding", "skip_incomplete", "max_length")
    datasets = [language.language_rows(table, model, reading) for table in tables]
    rows = datasets[0]
    task = Task(datasets, len(rows), CROSS_ENTROPY, "labels", shift=1, rate=_PRETRAINED_RATE)
    task.pad = dict.fromkeys(rows[0], 0) | {"labels": language.IGNORED}
    task.batch_size = _LANGUAGE_BATCH
    tokens = sum(len(row["labels"]) for row in rows)
    counted = sum(int((row["labels"][1:] != language.IGNORED).sum()) for row in rows)
    task.description = f"{len(rows)} texts of {tokens} tokens, of which {counted} are predicted"
    return task


def _target_columns(table: Table, reading: Reading, others: Sequence[str] = ()) -> Sequence[str]:
    """`others` are the columns that remain, if the inputs' are known."""
    found = reading.targets or [name for name in _USUAL_TARGETS if name in table] or others
    if not reading.targets and len(found) != 1:
        raise benday.InputError(
            f"cannot tell which column of {str(table.path)!r} is the target: it has "
            f"{listed(table.names)}",
            hint="name it with --target; the file needs a header row that names its columns",
        )
    return found


def _text_column(table: Table, targets: Sequence[str]) -> str:
    others = table.others(targets)
    if len(others) != 1 or all(is_number(str(cell)) for cell in table.column(others[0])):
        raise benday.InputError(
            f"cannot tell which column of {str(table.path)!r} is the text: it has "
            f"{listed(table.names)}",
            hint="name it with --text",
        )
    return others[0]


def _of_texts(
    tables: Sequence[Table], loss: str | None, model: Model, new_head: bool, reading: Reading
) -> Task:
    reading.allow("texts", *_OF_TABLES, "texts", "tokenizer", "max_length")
    first = tables[0]
    columns = reading.texts or ["text"] * ("text" in first)
    names = _target_columns(first, reading, first.others(columns) if columns else ())
    columns = columns or [_text_column(first, names)]
    if loss not in (None, *LOSSES.values()):
        raise _not_in_model(str(loss), names)
    tables = [table.complete([*columns, *names], reading) for table in tables]
    targets = table_targets(tables, names, loss, model, new_head, reading)
    encoder, target = texts.TextEncoder(model, reading), _target_name(model)
    datasets = [encoder.rows(table, columns, reading.notes) for table in tables]
    for rows, values in zip(datasets, targets.values):
        for row, value in zip(rows, values):
            row[target] = value
    task = _supervised(datasets, targets, model, f"rows: {listed(names)} from {listed(columns)}")
    task.pad, task.rate = encoder.pad, _PRETRAINED_RATE
    return task


def _of_features(
    tables: Sequence[Table], loss: str | None, model: Model, new_head: bool, reading: Reading
) -> Task:
    reading.allow("a table of numbers", *_OF_TABLES, "features")
    is_in_model = loss not in (None, *LOSSES.values())
    if is_in_model and reading.targets:
        raise _not_in_model(str(loss), reading.targets)
    names = () if is_in_model else _target_columns(tables[0], reading)
    inputs = feature_columns(tables[0], names, model, reading)
    columns = [name for each in inputs.values() for name in each]
    tables = [table.complete([*columns, *names], reading) for table in tables]
    datasets = [
        {x: feature_array(table, each, model.inputs[x], reading) for x, each in inputs.items()}
        for table in tables
    ]
    if is_in_model:
        task = Task(datasets, len(tables[0]), str(loss), None)
    else:
        targets = table_targets(tables, names, loss, model, new_head, reading)
        for arrays, values in zip(datasets, targets.values):
            arrays[_target_name(model)] = values
        source = f"rows: {listed(names)} from {listed(columns)}"
        task = _supervised(datasets, targets, model, source)
    if len(inputs) == 1:
        task.metadata[FEATURES] = columns
    return task

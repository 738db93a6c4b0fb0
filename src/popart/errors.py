"""PopART's exceptions, and the translation of Benday's into them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import benday


class popart_exception(Exception):
    pass


class popart_internal_exception(popart_exception):
    pass


class popart_runtime_error(popart_exception):
    pass


class OutOfMemoryException(popart_exception):
    pass


class poplibs_exception(Exception):
    pass


class poplar_exception(Exception):
    pass


class poplar_runtime_error(poplar_exception):
    pass


class poplar_application_runtime_error(poplar_runtime_error):
    pass


class poplar_system_runtime_error(poplar_runtime_error):
    pass


class poplar_recoverable_runtime_error(poplar_system_runtime_error):
    pass


class poplar_unrecoverable_runtime_error(poplar_system_runtime_error):
    pass


class poplar_unknown_runtime_error(poplar_system_runtime_error):
    pass


ABORTED = "the run was ended by an Abort operator"


@contextlib.contextmanager
def translated(
    kind: type[popart_exception] = popart_exception, of_application: str = ABORTED
) -> Iterator[None]:
    """Benday's errors become `kind`, but for a failed check with the message `of_application`."""
    try:
        yield
    except benday.Error as error:
        raised = poplar_application_runtime_error if of_application in str(error) else kind
        raise raised(str(error)) from error
    except MemoryError as error:
        raise OutOfMemoryException(str(error)) from error

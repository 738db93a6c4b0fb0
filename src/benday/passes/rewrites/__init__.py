"""The named rewrites, a file for each family. Importing a file registers its rewrites."""

# isort: off
from benday.passes.rewrites import views, arithmetic, indexing, products, motion, control  # noqa: F401
from benday.passes.rewrites import recurrences, attention  # noqa: F401
from benday.passes.rewrites.table import names

__all__ = ["names"]

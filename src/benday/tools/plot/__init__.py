"""The picture that `benday train --plot` makes of a run."""

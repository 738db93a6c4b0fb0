"""`python -m benday` is the `benday` command."""

from benday.tools.cli import main

main()

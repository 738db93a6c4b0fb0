"""Regular expressions in RE2's dialect. Python's differ in syntax, and may backtrack for ever."""

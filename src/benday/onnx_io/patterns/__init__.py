"""Regular expressions in RE2's dialect. Python's own differ in syntax, and may backtrack for ever."""

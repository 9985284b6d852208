"""Triton's own decisions, which extend those of `_core` and follow its rules: no I/O, and one writer for each field."""

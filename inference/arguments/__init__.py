"""The kinds of `Argument`."""

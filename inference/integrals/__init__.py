"""The kinds of `Integral`."""

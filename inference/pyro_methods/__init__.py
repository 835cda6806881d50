"""Pyro's own engines, started from the data and rescaled, so that there is nothing to tune."""

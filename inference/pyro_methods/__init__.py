"""Pyro's own engines, started from the data and rescaled, so that the user writes no guide and tunes nothing."""

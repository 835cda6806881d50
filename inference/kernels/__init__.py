"""The compiled twins of the passes, in numba. `sums.py` is the way in."""

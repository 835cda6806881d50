"""The E-step as matrix products, in torch and in numba. `linear.py` is the way in."""

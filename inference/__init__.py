"""Engines for any Pyro program. `em.py` is the place to start reading, and `methods.py` the way in."""

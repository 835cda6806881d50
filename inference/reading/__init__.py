"""Run a program, lay out its sites, and prove its closed forms. `traced.py` is the way in."""

"""Run a program, lay out its sites, and prove its closed forms. `structure.py` is the way in."""

"""One step for a small mixture as a short run of array operations. The textbook's step is its reference.

On a few hundred rows the arithmetic of a step takes a tenth of the time of the calls that arrange it. So
every index is worked out once here, and NumPy, whose calls cost a quarter of torch's, does the arranging.
"""

from .step import FlatStep, Found

__all__ = ["FlatStep", "Found"]

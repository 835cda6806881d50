"""From a file as people save it to the numbers for a fit, and back to a file."""

from .choice import Choice, choose_columns
from .reading import read_table
from .table import Table
from .writing import atomic_write, check_output, write_table

__all__ = ["Choice", "Table", "atomic_write", "check_output", "choose_columns", "read_table", "write_table"]

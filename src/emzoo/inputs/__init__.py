"""The one path from what a user passes to what a program and the engine take."""

from .arguments import Arguments, arguments_of, numbers_of
from .binding import Binding, name_of
from .preparing import prepare

__all__ = ["Arguments", "Binding", "arguments_of", "name_of", "numbers_of", "prepare"]

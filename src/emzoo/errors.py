"""The two errors that emzoo raises for bad input, and their messages. They do not import torch."""

from collections.abc import Callable
from string import Formatter
from typing import Any, Self


class Speller(Formatter):
    """Fills in a message for a Python user. Another front, such as the command line, overrides the terms."""

    def option(self, python: str) -> str:
        """An option, as `max_iter` or `method='svi'`."""
        return python

    def advice(self, python: str) -> str:
        """A remedy that only makes sense in Python."""
        return python

    def spell(self, text: str) -> str:
        """Any text; only a `Message` has terms to spell."""
        return self.fill(text.template, text.fields) if isinstance(text, Message) else text

    def fill(self, template: str, fields: dict[str, Any]) -> str:
        """The template with its fields and its terms."""
        return self.vformat(template, (), {"option": self.option, "advice": self.advice, **fields})

    def format_field(self, value: Any, spec: str) -> str:
        if isinstance(value, Message):
            return self.spell(value)
        return value(spec) if getattr(value, "__self__", None) is self else format(value, spec)


class Message(str):
    """Text that keeps its template and its fields, so that it can be told again in other terms.

    The field `row` is a row's number from 0, and `{option:...}` and `{advice:...}` go to the `Speller`.

    >>> said = Message("Row {row} is odd. Use {option:method='svi'}.", row=0)
    >>> said.renumbered(lambda row: row + 2), said.field("option")
    ("Row 2 is odd. Use method='svi'.", 'method')
    """

    template: str
    fields: dict[str, Any]

    def __new__(cls, template: str, /, **fields: Any) -> Self:
        self = super().__new__(cls, Speller().fill(template, fields))
        self.template, self.fields = template, fields
        return self

    def __getnewargs_ex__(self) -> tuple[tuple[str], dict[str, Any]]:
        return (self.template,), self.fields

    def field(self, name: str) -> Any:
        """The first of that name, here or in a message among the fields. An option gives its own name."""
        for _, key, spec, _ in Formatter().parse(self.template):
            value = self.fields.get(key or "")
            if key == name:
                return (spec or "").partition("=")[0] if key == "option" else value
            if isinstance(value, Message) and (inner := value.field(name)) is not None:
                return inner
        return None

    def renumbered(self, number: Callable[[int], Any]) -> "Message":
        """The same message, with each row under another number."""
        fields = {k: x.renumbered(number) if isinstance(x, Message) else x for k, x in self.fields.items()}
        if "row" in fields:
            fields["row"] = int(number(self.fields["row"]))
        return Message(self.template, **fields)


def as_message(text: str) -> Message:
    """Plain text becomes a message with nothing to spell."""
    return text if isinstance(text, Message) else Message("{text}", text=text)


def option_named(name: str) -> Message:
    """An option whose name is not known until the message is made."""
    return Message(f"{{option:{name}}}")


class InputError(ValueError):
    """`row`, `column`, `site` and `option` are what the message names, or None."""

    def __init__(self, message: str = "", *, column: Any = None, site: str | None = None) -> None:
        self.message = as_message(message)
        super().__init__(str(self.message))
        self.row: int | None = self.message.field("row")
        self.column = self.message.field("column") if column is None else column
        self.site: str | None = site or self.message.field("site")
        self.option: str | None = self.message.field("option")

    @classmethod
    def of(cls, template: str, /, **fields: Any) -> Self:
        """The error with this `Message`."""
        return cls(Message(template, **fields))

    def saying(self, message: str) -> Self:
        """An error about the same column and site, in other words."""
        return type(self)(message, column=self.column, site=self.site)


class DataError(InputError):
    """The data cannot be used as given. The message names the cause and a remedy."""


class ModelError(InputError):
    """The model or an option cannot be used as given. The message names the cause and a remedy."""


class FitWarning(UserWarning):
    """A finding about a fit: it is returned, but should be read before it is trusted."""

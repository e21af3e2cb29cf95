"""Operations that can make far more than they are given, which are checked before they run.

Any other takes time and memory in proportion to its operands, so counting its result is enough.
"""

import re
from collections.abc import Sequence, Sized
from typing import Any

from jinja2.sandbox import SandboxedEnvironment, SandboxedFormatter

from cuqmv._models.tokenizer.budget import Budget, LimitError

# Filters and methods, by name. These make as much as a number among their arguments says.
_WIDTHS = {"center", "ljust", "rjust", "zfill", "to_bytes", "batch", "slice", "round"}
# These may put an argument in the place of every character.
_PER_CHARACTER = {"expandtabs", "translate"}
# These may compare every character with all of an argument.
_SEARCHES = {"trim", "strip", "lstrip", "rstrip", "rfind", "rindex", "rsplit", "rpartition"}
# These can take quadratic time. Chat templates have no use for them on long values.
_QUADRATIC = {"wordwrap", "striptags", "urlize", "pprint", "encode", "decode", "fromkeys"}
_QUADRATIC |= {"strftime_now", "symmetric_difference", "union"}
_CHECKED = (
    _WIDTHS | _PER_CHARACTER | _SEARCHES | _QUADRATIC | {"indent", "replace", "join", "format"}
)
_LONGEST_QUADRATIC = 4096
_COMPARISONS_PER_CHARACTER = 1024
_PERCENT_WIDTHS = re.compile(r"[%)][-#0 +]*(\*|\d*)\.?(\*|\d*)")


def check_call(budget: Budget, name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """`subject` is what a filter is applied to, or the object of a method."""
    budget.allow(given := sum(map(budget.size, arguments)))
    if name not in _CHECKED:
        return
    size = budget.size(subject)
    number = max((abs(each) for each in arguments if isinstance(each, int)), default=0)
    if name in _WIDTHS:
        budget.allow(number * (1 + given if name in ("batch", "slice") else 1))
    elif name in _PER_CHARACTER:
        budget.allow(size * (number + given))
    elif name in _SEARCHES:
        budget.allow(size * given / _COMPARISONS_PER_CHARACTER)
    elif name in _QUADRATIC and size + given > _LONGEST_QUADRATIC:
        raise LimitError(f"it gives {name} more than {_LONGEST_QUADRATIC} characters, the limit")
    elif name == "indent":
        budget.allow((len(str(subject).splitlines()) + 1) * (number + given))
    elif name == "replace" and len(arguments) > 1:
        text, old, new = (a if isinstance(a, bytes) else str(a) for a in (subject, *arguments[:2]))
        budget.allow(text.count(old) * (len(new) - len(old)))  # type: ignore[arg-type]
    elif name == "join":
        budget.allow(_length(subject) * given)
    elif name == "format":
        _check_percent(budget, str(subject), tuple(arguments))


def check_operator(budget: Budget, operator: str, left: Any, right: Any) -> None:
    if operator == "*":
        for count, repeated in (left, right), (right, left):
            if isinstance(count, int) and isinstance(repeated, Sized):
                budget.allow(count * budget.size(repeated))
    elif operator == "**" and isinstance(left, int) and isinstance(right, int):
        budget.allow_bits((left.bit_length() - 1) * right)
    elif operator == "%" and isinstance(left, str | bytes):
        _check_percent(budget, str(left), right)


def _length(value: object) -> int:
    return len(value) if isinstance(value, Sized) else 0


def _check_percent(budget: Budget, pattern: str, values: Any) -> None:
    each = values if isinstance(values, tuple) else (values,)
    widths = [width for found in _PERCENT_WIDTHS.findall(pattern) for width in found if width]
    size = sum(float(width) for width in widths if width != "*")
    if "*" in widths:
        size += sum(abs(value) for value in each if isinstance(value, int))
    budget.allow(size + pattern.count("%(") * budget.size(values))  # A name can be repeated.


class FormatCheck(SandboxedFormatter):
    """A trial of `str.format`. A field's width can come from another field, so it has to run."""

    def __init__(self, environment: SandboxedEnvironment, budget: Budget) -> None:
        super().__init__(environment)
        self._budget, self._size = budget, 0.0

    def format_field(self, value: Any, format_spec: str) -> Any:
        self._size += self._budget.size(value) + sum(map(float, re.findall(r"\d+", format_spec)))
        self._budget.allow(self._size)
        return super().format_field(value, format_spec)

"""A chat template in Jinja's sandbox, with what transformers offers it, and within a budget."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from cuqmv._checkpoints.files import quoted
from cuqmv._models.tokenizer import costs
from cuqmv._models.tokenizer.budget import Budget, LimitError

LONGEST_SOURCE = 1 << 18
# Outside a rendering this has no value, which keeps Jinja from running filters as it compiles.
_BUDGET: ContextVar[Budget] = ContextVar("budget")
_COUNT = "count value"  # A template cannot spell this filter's name.
# These filters can take long for each item, and yield none.
_SLOW_PER_ITEM = {"sum", "unique", "select", "reject", "selectattr", "rejectattr"}


class Template:
    def __init__(self, source: str) -> None:
        self._source = source
        self._compiled: Any = None
        if len(source) > LONGEST_SOURCE:
            raise LimitError(f"it has {len(source)} characters; the limit is {LONGEST_SOURCE}")

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            self._compiled = self._compiled or _compile(self._source)
            outer = _BUDGET.set(Budget(dict(variables)))
            try:
                return str(self._compiled.render(variables))
            finally:
                _BUDGET.reset(outer)
        except LimitError:
            raise
        except RecursionError:
            raise LimitError("it nests deeper than Python's recursion limit") from None
        except Exception as error:  # A template can raise anything.
            raise ValueError(f"the model's chat template failed: {quoted(str(error))}") from error


def _compile(source: str) -> Any:
    sandbox = _Sandbox()
    tree = _Counting().visit(sandbox.parse(source))
    return sandbox.from_string(tree.set_environment(sandbox))


class _Generation(Extension):
    """`{% generation %}` marks replies for training. Here it is only a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Counting(NodeTransformer):
    """Sends through the budget what the sandbox has no hook for: loops, literals, `~`, slices."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(_filter(nodes.Const(0), _COUNT)))
            node.test = node.test and _filter(node.test, _COUNT)
        elif isinstance(node, nodes.Concat):
            return _filter(nodes.List(node.nodes), "join")
        elif isinstance(node, nodes.List | nodes.Dict | nodes.Compare) or (
            (isinstance(node, nodes.Test) and node.args)
            or (isinstance(node, nodes.Tuple) and node.ctx == "load")
            or (isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice))
        ):
            return _filter(node, _COUNT)
        return node


def _filter(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Namespace(Namespace):
    """This is the one value that a template can change, so it prints nothing of what it holds."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "-", "*", "**", "%"))

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[loopcontrols, _Generation],
            optimized=False,
            finalize=lambda value: _count(str(value)),
        )
        del self.globals["lipsum"]
        self.globals |= {"namespace": _Namespace, "raise_exception": raise_exception}
        self.globals["strftime_now"] = strftime_now
        self.filters["tojson"] = _to_json
        self.filters = {name: _counted(name, each) for name, each in self.filters.items()}
        self.filters[_COUNT] = _count
        for name in "divisibleby", "even", "odd":  # On a string, their % would format it.
            self.tests[name] = _for_numbers(self.tests[name])

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Jinja joins the result with this, and what a macro or a block has written."""
        budget, kept, size = _BUDGET.get(), [], 0
        for piece in pieces:
            size += len(piece)
            budget.allow(size)
            kept.append(piece)
        return budget.count("".join(kept))

    def getitem(self, obj: Any, argument: Any) -> Any:
        _BUDGET.get().tick()
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _BUDGET.get()
        costs.check_operator(budget, operator, left, right)
        return budget.count(self.binop_table[operator](left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget, name = _BUDGET.get(), getattr(function, "__name__", "")
        subject = getattr(function, "__self__", None)
        # Jinja passes the variables of the enclosing loop and block along as arguments.
        given = [*args, *(v for k, v in kwargs.items() if k not in ("_loop_vars", "_block_vars"))]
        if name == "join" and len(args) == 1:  # The method has the filter's operands in reverse.
            args = (list(args[0]),)
            subject, given = args[0], [subject]
        costs.check_call(budget, name, subject, given)
        return budget.count(super().call(context, function, *args, **kwargs))

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if not (format := super().wrap_str_format(value)):
            return None

        def checked(*args: Any, **kwargs: Any) -> str:
            named = args[0] if value.__name__ == "format_map" else kwargs
            costs.FormatCheck(self, _BUDGET.get()).vformat(value.__self__, args, named)
            return format(*args, **kwargs)

        return checked


def _count(value: Any) -> Any:
    return _BUDGET.get().count(value)


def _for_numbers(test: Any) -> Callable[..., bool]:
    def checked(value: Any, *args: Any, **kwargs: Any) -> bool:
        return bool(test(value + 0, *args, **kwargs))

    return checked


def _counted(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    at = int(hasattr(function, "jinja_pass_arg"))  # Such a filter gets a context first.

    @wraps(function)
    def counted(*args: Any, **kwargs: Any) -> Any:
        budget, subject, others = _BUDGET.get(), args[at], args[at + 1 :]
        if name == "join":
            subject = budget.count(list(subject))
        named = [kwargs[key] for key in sorted(kwargs, key=_old_then_new)] if kwargs else ()
        costs.check_call(budget, name, subject, [*others, *named])
        if name in _SLOW_PER_ITEM and subject:
            subject = map(budget.count, subject)
        result = function(*args[:at], subject, *others, **kwargs)
        return map(budget.count, result) if isinstance(result, Iterator) else budget.count(result)

    return counted


def _old_then_new(keyword: str) -> tuple[bool, bool]:
    """The cost of `replace` depends on which argument is which."""
    return keyword != "old", keyword != "new"


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    _BUDGET.get().allow(indent if isinstance(indent, int) else 0)
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return _Sandbox.concat(encoder.iterencode(value))


def raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def strftime_now(format: str) -> str:
    return datetime.now().strftime(format)

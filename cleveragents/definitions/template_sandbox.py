"""A Jinja sandbox that limits the memory and the number of steps that a template can use."""

import re
from collections.abc import Callable, Iterable, Iterator, MappingView
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from types import BuiltinMethodType, GeneratorType
from typing import Any

from jinja2 import StrictUndefined, Template, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

# The budget is in characters. Every intermediate value, loop iteration and call is charged to it.
MAX_RENDER_CHARS = 2**25
STEP_COST_CHARS = 128
ITEM_COST_CHARS = 16
MAX_NUMBER = 1e100
BUDGET_EXCEEDED_MESSAGE = "it expands to too much text or needs too many steps"
CHARGE_FILTER = "_charge"
# Filters and methods whose result can be far larger than their arguments. Their size is estimated before the call.
PADDING_FUNCTIONS = {"center", "ljust", "rjust", "zfill", "to_bytes"}
REPEATING_FUNCTIONS = {"batch", "slice", "indent", "expandtabs", "join", "tojson", "wordwrap", "translate", "urlize"}
FORMAT_FIELD_PATTERN = r"%(?:\([^)]*\))?[^a-zA-Z%]*|\{[^}]*"

# Unset during compilation, so that Jinja's constant folding fails and leaves filters to run time.
_remaining_chars: ContextVar[int] = ContextVar("remaining_chars")


@contextmanager
def share_budget() -> Iterator[None]:
    """Charge all templates that are rendered in the block to one budget. A nested block joins the outer one."""
    if _remaining_chars.get(None) is not None:
        yield
        return
    with _remaining_chars.set(MAX_RENDER_CHARS):
        yield


def charge_value[Value](value: Value) -> Value:
    """Subtract the size of `value` from the budget, and return `value`."""
    size = STEP_COST_CHARS + _measure_size(value)
    _require_budget(size)
    _remaining_chars.set(_remaining_chars.get() - size)
    return value


def _require_budget(size: float) -> None:
    if size > _remaining_chars.get():
        raise OverflowError(BUDGET_EXCEEDED_MESSAGE)


def _measure_size(value: object) -> int:
    """Return the size of `value` in characters, counting a shared item once for each reference."""
    size, pending = 0, [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, list | tuple | dict | MappingView):
            size += len(item) * ITEM_COST_CHARS
            _require_budget(size)
            pending += [*item, *item.values()] if isinstance(item, dict) else item  # type: ignore[arg-type]
    return size


def _estimate_size(name: str, subject: Any, arguments: list[Any]) -> int:
    """Return an upper bound for the growth of `subject` under the filter or method `name`."""
    if name in ("format", "format_map"):
        fields = re.findall(FORMAT_FIELD_PATTERN, str(subject))
        specifications = " ".join(fields)
        if any("*" in field or "{" in field[1:] for field in fields):  # a width comes from the arguments
            specifications += str(arguments)
        width = max((int(digits[:20]) for digits in re.findall(r"\d+", specifications)), default=0)
        return len(fields) * (width + _measure_size(arguments))
    if name == "replace":
        texts = [argument for argument in arguments if isinstance(argument, str)]
        if isinstance(subject, str) and len(texts) == 2:  # as keyword arguments, they can come in either order
            return max(subject.count(old) * len(new) for old, new in (texts, texts[::-1]))
        return (len(str(subject)) + 1) * len(str(arguments))
    if name not in PADDING_FUNCTIONS | REPEATING_FUNCTIONS | {"round"}:
        return 0
    max_argument = max((abs(item) if isinstance(item, int) else _measure_size(item) for item in arguments), default=0)
    if name == "round":  # it computes 10 ** precision
        return max_argument**2
    return max_argument if name in PADDING_FUNCTIONS else max_argument * (_measure_size(subject) + 1)


def _materialize_generators(arguments: Iterable[Any]) -> list[Any]:
    """Turn generators, such as the result of `map`, into lists that can be measured."""
    return [list(item) if isinstance(item, GeneratorType) else item for item in arguments]


def _limit_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    subject_index = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes such a filter its context first

    @wraps(function)
    def call_filter(*args: Any, **kwargs: Any) -> Any:
        arguments = _materialize_generators(args)
        subject, *rest = arguments[subject_index:]
        _require_budget(_estimate_size(name, subject, [*rest, *kwargs.values()]))
        return charge_value(function(*arguments, **kwargs))

    return call_filter


class ChargeInserter(NodeTransformer):
    """Adds a charge to the syntax that has no hook in the sandbox: loops, `~`, slices and container literals."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        match node:
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(self._wrap_in_charge(nodes.Const(None))))
                node.test = node.test and self._wrap_in_charge(node.test)
            case nodes.Concat():
                node.nodes = [self._wrap_in_charge(operand) for operand in node.nodes]
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Getitem(arg=nodes.Slice()):
                return self._wrap_in_charge(node)
        return node

    @staticmethod
    def _wrap_in_charge(node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, CHARGE_FILTER, [], [], None, None, lineno=node.lineno or 1)


class LimitedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "+", "%"})

    def __init__(self) -> None:
        super().__init__(undefined=StrictUndefined, keep_trailing_newline=True)
        self.globals.clear()  # range and lipsum generate unlimited data
        self.policies["json.dumps_kwargs"] = {"default": str}  # on an undefined name, this raises the usual error
        self.filters = {name: _limit_filter(name, function) for name, function in self.filters.items()}
        self.filters[CHARGE_FILTER] = charge_value

    def compile_template(self, text: str) -> Template:
        tree = ChargeInserter().visit(self.parse(text))
        return self.from_string(tree.set_environment(self))

    def concat(self, pieces: Iterable[str]) -> str:
        """Join the buffered output of a macro or a `set` block."""
        return "".join(charge_value(list(pieces)))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = _materialize_generators(args)
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if isinstance(method, BuiltinMethodType):
            values = [value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
            _require_budget(_estimate_size(method.__name__, method.__self__, [*arguments, *values]))
        return charge_value(super().call(context, function, *arguments, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        is_numeric = isinstance(left, int | float) and isinstance(right, int | float)
        if operator == "**" or (operator == "*" and is_numeric and abs(left * right) > MAX_NUMBER):
            raise OverflowError("that would be too large")
        if operator == "*" and not is_numeric:
            count, sequence = (left, right) if isinstance(left, int) else (right, left)
            _require_budget(count * _measure_size(sequence))
        if operator == "%" and not is_numeric:
            _require_budget(_estimate_size("format", left, [right]))
        return charge_value(super().call_binop(context, operator, left, right))

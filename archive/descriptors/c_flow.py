"""Walk C or C++ from its entry points, into the functions that they call, and record what each loop does."""

import contextlib
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

from tree_sitter import Node

from archive.descriptors import c_nodes
from archive.descriptors.c_facts import Facts, Kind, Loop, Value, Variable, combine, of_kind, value_of, varying
from archive.descriptors.c_nodes import OPERATORS, child, declarators, integer, plain_name, text_of
from archive.descriptors.c_preprocessor import Unit
from device_agents.parsing import remembered

_MAX_STEPS = 40_000
_MAX_INLINED = 4  # calls of one function from one loop; the rest are taken to do the same
UNKNOWN_LENGTH = 1024
_FIRST_LOOK = 200  # steps before it is worth asking whether the facts suffice
_NOTHING = Value()
_INTEGER = Value("integer")
_LOADED = hash("load")
_Reading = TypeVar("_Reading")

_VECTOR_TYPE = re.compile(r"\b(__m\d+[a-z]*|Vectorized\w*|kf :: vec|vec|sv\w+_t|\w+\d+x\d+_t|\w*simd)\b")
_INTEGER_TYPE = re.compile(r"\b(u?int\d*(_t)?|long|short|unsigned|s?size_t|ptrdiff_t|bool|char|__mmask\d+)\b")
_VECTOR_CALL = re.compile(r"_mm\d*_(?!prefetch|malloc|free|sfence)|kf::(?!fence)|at::vec::|(v|sv)(ld|st)1")
_LOAD = re.compile(r"(.*::)?loadu?$|_mm\d*_(mask_?z?_?)?(load|i\d+gather)|s?vld1")
_STORE = re.compile(r"(.*::)?(store|stream)$|_mm\d*_(mask_?)?(store|stream)|s?vst1")
_COPY = re.compile(r".*(_cast|splat|set1|broadcast|vdup|Vectorized|permute|shuffle|_cvt|::vec$|::first$)")
_MULTIPLY = re.compile(r".*(fma|fmadd|_mul_|vmul|vmla)")
_SKIPPED = {"string_literal", "raw_string_literal", "type_descriptor", "sizeof_expression", "static_assert_declaration"}


class TooLongError(Exception):
    """The walk has used up its steps, or needs no more."""


def trace(unit: Unit, entry_names: Collection[str], suffice: Callable[[Facts], bool]) -> Facts:
    """Start at the functions that `entry_names` name; failing that, at all those that no other function mentions.

    The walk may end early, between two loop nests, once the facts so far `suffice`.
    """
    walker = Walker(unit, suffice)
    with contextlib.suppress(TooLongError):
        walker.visit(unit.root)
        functions = walker.functions
        entries = [name for name in functions if name in entry_names or name == "PYBIND11_MODULE"]
        if not entries:
            mentions = Counter(text_of(unit.root).split())
            entries = [name for name, overloads in functions.items() if mentions[name] <= len(overloads)]
        for name in entries:
            for function in functions[name]:
                walker.enter(function)
    return walker.facts


@remembered(512, 100)
def _built_in_kind(type_name: str) -> Kind:
    if re.search(r"\*|\b(vector|unique_ptr)\b", type_name):
        return "pointer"
    if _VECTOR_TYPE.search(type_name) and not _INTEGER_TYPE.search(type_name):  # counts and indices are not data
        return "vector"
    return "integer" if _INTEGER_TYPE.search(type_name) else "auto" if type_name == "auto" else "scalar"


class _Effects(NamedTuple):
    """What a library function does, by its name."""

    is_vector: bool
    loads: bool
    stores: bool
    copies: bool
    multiplies: bool


@remembered(512, 100)
def _effects(name: str) -> _Effects:
    loads, stores = bool(_LOAD.match(name)), name == ".store" or bool(_STORE.match(name))
    return _Effects(
        is_vector=loads or bool(_VECTOR_CALL.match(name)),
        loads=loads,
        stores=stores,
        copies=name in ("int", "int64_t", "float", "double") or bool(_COPY.match(name)),
        multiplies=bool(_MULTIPLY.match(name)),
    )


@functools.lru_cache(maxsize=1024)
def _number(constant: int | None) -> Value:
    return Value("scalar" if constant is None else "integer", constant=constant)


@remembered(1024, 32)
def _literal(text: str) -> Value:
    return _number(integer(text))


def _sources(values: list[Value]) -> frozenset[Variable]:
    return _NOTHING.sources.union(*[value.sources for value in values])


class _Scope(dict[str, Variable]):
    """The variables in sight, by name. `with` opens a block, at whose end its names are unbound."""

    def __init__(self) -> None:
        self._hidden: list[dict[str, Variable | None]] = [{}]  # for each open block, what its names meant before

    def bind(self, name: str, variable: Variable) -> None:
        self._hidden[-1].setdefault(name, self.get(name))
        self[name] = variable

    def innermost(self) -> list[Variable]:
        return [self[name] for name in self._hidden[-1]]

    def __enter__(self) -> None:
        self._hidden.append({})

    def __exit__(self, *_: object) -> None:
        for name, variable in self._hidden.pop().items():
            if variable is None:
                del self[name]
            else:
                self[name] = variable


class _Readings(dict[Node | None, _Reading]):
    """What `read` finds in each node. A function is walked again at each call, but its nodes are read once."""

    def __init__(self, read: Callable[[Any], _Reading]) -> None:
        self._read = read

    def __missing__(self, node: Node | None) -> _Reading:
        reading = self[node] = self._read(node)
        return reading


_Rule = Callable[[Any, Node], Value | None]
_RULES: dict[type, dict[int, tuple[_Rule | None, bool]]] = defaultdict(dict)
"""For each class of walker and each type of node met so far: the method that visits it, and if it is a statement."""


class Walker:
    """`visit` dispatches to the method that is named after the node's type."""

    def __init__(self, unit: Unit, suffice: Callable[[Facts], bool] | None = None) -> None:
        self.facts = Facts()
        self.functions: dict[str, list[Node]] = defaultdict(list)
        self._pragmas = unit.pragmas
        self._source = unit.text
        self._scope = _Scope()
        self._aliases: dict[str, Kind] = {}
        self._loops = [Loop(depth=0)]
        self._stack: list[Node] = []
        self._returned: list[Value] = []
        self._inlined: dict[tuple[int, int], list[Value]] = defaultdict(list)
        self._steps = 0
        self._suffice, self._next_look = suffice, _FIRST_LOOK
        self._rules = _RULES[type(self)]
        self._reads: dict[Variable, tuple[Value, Value]] = {}  # what each held when last read, and what that gave
        self._binaries = _Readings(c_nodes.read_binary)
        self._calls = _Readings(c_nodes.read_call)
        self._declarations = _Readings(c_nodes.read_declaration)
        self._declarators = _Readings(c_nodes.read_declarator)
        self._parameters = _Readings(c_nodes.read_parameters)

    def enter(self, function: Node) -> None:
        known = len(self.facts.loops)
        self._inline(function, [], [])
        outermost = [loop for loop in self.facts.loops[known:] if loop.depth == 1 and loop.from_zero]
        sweeps = sum(loop.has_inner for loop in outermost) or len(outermost)
        self.facts.sweeps = max(self.facts.sweeps, sweeps)

    def visit(self, node: Node | None) -> Value:
        if node is None:
            return _NOTHING
        rule, is_statement = self._rules.get(node.kind_id) or self._find_rule(node)
        if rule is None:
            return _NOTHING
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise TooLongError
        if is_statement and node.start_byte in self._pragmas:
            self.facts.pragmas += self._pragmas[node.start_byte]
        return rule(self, node) or _NOTHING

    def _find_rule(self, node: Node) -> tuple[_Rule | None, bool]:
        name = node.type
        rule = None if name in _SKIPPED else getattr(type(self), "_" + name, type(self)._children)
        return self._rules.setdefault(node.kind_id, (rule, name.endswith("statement")))

    def _children(self, node: Node) -> Value:
        value = _NOTHING
        for part in node.named_children:
            value = self.visit(part)
        return value

    def _text(self, node: Node | None) -> str:
        """A quicker `text_of`."""
        return self._source[node.start_byte : node.end_byte] if node else ""

    def _end_if_enough(self) -> None:
        if self._suffice and len(self._loops) == 1 and self._steps > self._next_look:
            self._next_look = self._steps * 5 // 4  # each look goes through all of the facts
            if self._suffice(self.facts):
                raise TooLongError

    # Declarations

    def _function_definition(self, node: Node) -> None:
        names = [plain_name(text_of(part)).split("::")[-1] for part in declarators(child(node, "declarator"))]
        self.functions["".join(names[-1:])].append(node)

    def _type_definition(self, node: Node) -> None:
        name = child(node, "name") or child(node, "declarator")
        self._aliases[text_of(name)] = self._kind(text_of(child(node, "type")))

    _alias_declaration = _type_definition

    def _kind(self, type_name: str) -> Kind:
        return self._aliases.get(type_name) or _built_in_kind(type_name)

    def _declaration(self, node: Node) -> Value:
        (type_name, is_const, declared), value = self._declarations[node], _NOTHING
        if self._stack and "vector" in type_name and re.search(r"\bvector < (float|double)", type_name):
            self.facts.allocates = True
        for declarator, initial in declared:
            value = self.visit(initial)
            variable = self._declare(type_name, declarator, value if is_const else varying(value))
            if variable.elements > 1 and self._stack and not is_const:
                self.facts.arrays.append(variable)
        return value

    def _declare(self, type_name: str, declarator: Node | None, value: Value) -> Variable:
        name, is_pointer, sizes = self._declarators[declarator]
        kind = "pointer" if is_pointer else self._kind(type_name)
        variable = Variable(value.kind if kind == "auto" else kind, len(self._loops) - 1, value)
        for size in sizes:
            variable.elements *= self.visit(size).constant or UNKNOWN_LENGTH
        self._scope.bind(name, variable)
        return variable

    # Statements

    def _compound_statement(self, node: Node) -> None:
        with self._scope:
            self._children(node)

    def _return_statement(self, node: Node) -> None:
        self._returned.append(self._children(node))

    def _if_statement(self, node: Node) -> Value:
        test = self.visit(child(node, "condition"))
        branches = node.child_by_field_name("consequence"), node.child_by_field_name("alternative")
        if test.constant is not None:
            return self.visit(branches[not test.constant])
        return combine("?", [self.visit(branch) for branch in branches])

    _conditional_expression = _if_statement

    def _for_statement(self, node: Node) -> None:
        with self._scope:
            start = self.visit(child(node, "initializer"))
            counters = self._scope.innermost()
            loop = Loop(len(self._loops), frozenset(counters), from_zero=start.constant == 0)
            bounds = [start, self.visit(child(node, "condition")), *[counter.value for counter in counters]]
            loop.is_tile = self._covers_a_block(bounds)
            update = child(node, "update")
            loop.strided = "+=" in self._text(update) and self.visit(child(update, "right")).constant != 1
            self._loops[-1].has_inner = True
            self._loops.append(loop)
            self.facts.loops.append(loop)
            self.visit(child(node, "body"))
            self._loops.pop()
        self._end_if_enough()

    _while_statement = _do_statement = _for_range_loop = _for_statement

    def _covers_a_block(self, bounds: list[Value]) -> bool:
        """Whether a loop's bounds follow an outer loop that strides, or follow any and are clamped."""
        clamped = any(bound.clamped for bound in bounds)
        counters = [counter for outer in self._loops if outer.strided or clamped for counter in outer.counters]
        return bool(counters) and not _sources(bounds).isdisjoint(counters)

    # Expressions

    def _number_literal(self, node: Node) -> Value:
        return _literal(self._source[node.start_byte : node.end_byte])

    _true = _false = _number_literal

    def _identifier(self, node: Node) -> Value:
        name = self._source[node.start_byte : node.end_byte]
        if (variable := self._scope.get(name)) is None:
            return Value(function=self.functions[name][0]) if name in self.functions else _INTEGER
        if variable.kind == "vector":
            self._uses("vector")
        value, known = variable.value, self._reads.get(variable)
        if known is None or known[0] is not value:
            read = value_of((variable.kind, value.shape, value.sources | {variable}, *value[3:]))
            known = self._reads[variable] = value, read
        return known[1]

    def _uses(self, kind: Kind) -> None:
        if kind == "vector" and self._stack:
            self.facts.uses_vectors = self._loops[-1].uses_vectors = True

    def _new_expression(self, node: Node) -> Value:
        self.facts.allocates |= bool(self._stack)
        return Value("pointer")

    def _lambda_expression(self, node: Node) -> Value:
        return Value(function=node)

    def _cast_expression(self, node: Node) -> Value:
        type_name = self._text(child(node, "type"))
        kind, value = self._kind(type_name), self.visit(child(node, "value"))
        self._uses(self._kind(type_name.replace("*", "").replace("const", "").strip()))
        return of_kind(kind, value)

    def _subscript_expression(self, node: Node) -> Value:
        values = [self.visit(part) for part in node.named_children]
        if self._source[node.start_byte] == "&" and self._text(child(node, "operator")) == "&":
            return of_kind("pointer", values[0])
        if values[0].kind in ("vector", "scalar", "integer"):  # a local array's element, or a vector's lane
            return varying(values[0])
        return Value("scalar", _LOADED, _sources(values), None, "scalar")

    _pointer_expression = _subscript_expression

    def _unary_expression(self, node: Node) -> Value:
        value, symbol = self._children(node), text_of(child(node, "operator"))
        known = value.constant
        return value._replace(constant=None if known is None else {"!": int(not known), "-": -known}.get(symbol))

    def _binary_expression(self, node: Node) -> Value:
        first, symbol, second = self._binaries[node]
        left, right = self.visit(first), self.visit(second)
        if left.constant is not None and right.constant is not None and symbol in OPERATORS:
            return _number(int(OPERATORS[symbol](left.constant, right.constant)))
        if symbol in ("&&", "||"):
            truths = {bool(side.constant) for side in (left, right) if side.constant is not None}
            if (symbol == "||") in truths:
                return _number(int(symbol == "||"))
        return self._operation(symbol, [left, right])

    def _operation(self, label: str, operands: list[Value]) -> Value:
        value = combine(label, operands, label == "*" or (len(label) > 2 and _effects(label).multiplies))
        if value.kind in ("scalar", "vector"):
            self._loops[-1].operations += 1
        return value

    def _assignment_expression(self, node: Node) -> Value:
        target, symbol, right = self._binaries[node]
        value, old = self.visit(right), self.visit(target)
        if symbol != "=":
            value = self._operation(symbol[:-1], [old, value])
        variable, loop = self._scope.get(self._text(target).partition(" ")[0]), self._loops[-1]
        if variable is None or (variable.kind == "pointer" and target and target.type != "identifier"):
            loop.stored.append(value)
            return value
        if variable in value.sources and variable.depth < loop.depth and variable.kind in ("scalar", "vector"):
            loop.accumulators[variable] = value
        variable.value = varying(value)
        return value

    def _call_expression(self, node: Node) -> Value:
        name, callee, receiver, nodes = self._calls[node]
        arguments = [self.visit(argument) for argument in nodes]
        if function := self._resolve(name, callee, len(nodes)):
            return self._inline(function, nodes, arguments)
        self.facts.calls.add(name)
        self._loops[-1].calls.add(name)
        for argument in arguments:
            if argument.function:
                self._inline(argument.function, [], [])
        return self._library_call(name, [self.visit(receiver), *arguments] if receiver else arguments, callee)

    def _resolve(self, name: str, callee: Node | None, count: int) -> Node | None:
        """The candidate's own function or lambda that a call means, if any."""
        if callee and callee.type == "lambda_expression":
            return callee
        if name in self._scope:
            return self._scope[name].value.function
        if name.startswith(("std::", "kf::", "at::")):
            return None
        if not (overloads := self.functions.get(name.rpartition("::")[2].rpartition(".")[2])):
            return None
        usable = [function for function in overloads if function not in self._stack]
        if len(usable) == 1:
            return usable[0]
        return min(usable, key=lambda function: len(self._parameters[function]) != count, default=None)

    def _library_call(self, name: str, operands: list[Value], callee: Node | None) -> Value:
        effects = _effects(name)
        if is_vector := effects.is_vector or self._aliases.get(name) == "vector":
            self._uses("vector")
        if effects.loads:
            return Value("vector", _LOADED, _sources(operands), None, "vector")
        if effects.stores:
            self._loops[-1].stored += [operand for operand in operands if operand.kind == "vector"]
            return _NOTHING
        if operands and (effects.copies or name in self._aliases):
            value = operands[-1 if "permutex" in name else 0]
            if "broadcast" in name and value.kind == "pointer":
                value = value._replace(loaded="scalar")
            kind = "vector" if is_vector else self._kind(text_of(callee)) if "cast" in name else value.kind
            return of_kind(kind, value)
        if name in (".get", ".data", ".data_ptr") or "alloc" in name:
            return Value("pointer")
        value = self._operation(name, operands)
        return of_kind("scalar" if "reduce" in name else "vector", value) if is_vector else value

    def _inline(self, function: Node, nodes: list[Node], arguments: list[Value]) -> Value:
        earlier = self._inlined[function.id, id(self._loops[-1])]
        if function in self._stack or len(earlier) >= _MAX_INLINED:
            return earlier[-1] if earlier else Value()
        outer_returned, self._returned = self._returned, []
        passed = [self._scope.get(self._text(node)) for node in nodes]
        self._stack.append(function)
        with self._scope:
            for index, (type_name, declarator, name, is_reference) in enumerate(self._parameters[function]):
                value = arguments[index] if index < len(arguments) else _NOTHING
                self._declare(type_name, declarator, value if type_name == "bool" else varying(value))
                if index < len(passed) and (shared := passed[index]) and (is_reference or shared.elements > 1):
                    self._scope.bind(name, shared)
            self.visit(child(function, "body"))
        self._stack.pop()
        returned, self._returned = self._returned, outer_returned
        earlier.append(returned[0] if len(returned) == 1 else combine("return", returned))
        return earlier[-1]

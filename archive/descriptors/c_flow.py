"""Walk C or C++ from its entry points, into the functions that they call, and record what each loop does."""

import contextlib
import re
from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Collection, Iterator

from tree_sitter import Node

from archive.descriptors.c_facts import Facts, Kind, Loop, Value, Variable, combine
from archive.descriptors.c_nodes import OPERATORS, child, declarators, integer, parameters, plain_name, text_of
from archive.descriptors.c_preprocessor import Unit

_MAX_STEPS = 40_000
_MAX_INLINED = 4  # calls of one function from one loop; the rest are taken to do the same
UNKNOWN_LENGTH = 1024
_NOTHING = Value()

_VECTOR_TYPE = re.compile(r"\b(__m\d+[a-z]*|Vectorized\w*|kf :: vec|vec|sv\w+_t|\w+\d+x\d+_t|\w*simd)\b")
_INTEGER_TYPE = re.compile(r"\b(u?int\d*(_t)?|long|short|unsigned|s?size_t|ptrdiff_t|bool|char|__mmask\d+)\b")
_VECTOR_CALL = re.compile(r"_mm\d*_(?!prefetch|malloc|free|sfence)|kf::(?!fence)|at::vec::|(v|sv)(ld|st)1")
_LOAD = re.compile(r"(.*::)?loadu?$|_mm\d*_(mask_?z?_?)?(load|i\d+gather)|s?vld1")
_STORE = re.compile(r"(.*::)?(store|stream)$|_mm\d*_(mask_?)?(store|stream)|s?vst1")
_COPY = re.compile(r".*(_cast|splat|set1|broadcast|vdup|Vectorized|permute|shuffle|_cvt|::vec$|::first$)")
_MULTIPLY = re.compile(r".*(fma|fmadd|_mul_|vmul|vmla)")
_SKIPPED = {"string_literal", "raw_string_literal", "type_descriptor", "sizeof_expression", "static_assert_declaration"}


class TooLongError(Exception):
    """The walk has used up its steps."""


def trace(unit: Unit, entry_names: Collection[str]) -> Facts:
    """Start at the functions that `entry_names` name; failing that, at all those that no other function mentions."""
    walker = Walker(unit)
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


class _Scope(ChainMap[str, Variable]):
    """Variables by name. ChainMap's own look-up goes through the blocks twice, and raises in each that it misses."""

    def get(self, name: str) -> Variable | None:  # type: ignore[override]
        for block in self.maps:
            if name in block:
                return block[name]
        return None

    def __contains__(self, name: object) -> bool:
        return self.get(str(name)) is not None


class Walker:
    """`visit` dispatches to the method that is named after the node's type."""

    def __init__(self, unit: Unit) -> None:
        self.facts = Facts()
        self.functions: dict[str, list[Node]] = defaultdict(list)
        self._pragmas = unit.pragmas
        self._scope = _Scope()
        self._aliases: dict[str, Kind] = {}
        self._loops = [Loop(depth=0)]
        self._stack: list[Node] = []
        self._returned: list[Value] = []
        self._inlined: dict[tuple[int, int], list[Value]] = defaultdict(list)
        self._steps = 0

    def enter(self, function: Node) -> None:
        known = len(self.facts.loops)
        self._inline(function, [], [])
        outermost = [loop for loop in self.facts.loops[known:] if loop.depth == 1 and loop.from_zero]
        sweeps = sum(loop.has_inner for loop in outermost) or len(outermost)
        self.facts.sweeps = max(self.facts.sweeps, sweeps)

    def visit(self, node: Node | None) -> Value:
        if node is None or (name := node.type) in _SKIPPED:
            return _NOTHING
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise TooLongError
        if name.endswith("statement"):
            self.facts.pragmas += self._pragmas.get(node.start_byte, ())
        rule: Callable[[Node], Value | None] = getattr(self, "_" + name, self._children)
        return rule(node) or _NOTHING

    def _children(self, node: Node) -> Value:
        values = [self.visit(part) for part in node.named_children]
        return values[-1] if values else Value()

    @contextlib.contextmanager
    def _block(self) -> Iterator[None]:
        self._scope = self._scope.new_child()
        yield
        self._scope = self._scope.parents

    # Declarations

    def _function_definition(self, node: Node) -> None:
        names = [plain_name(text_of(part)).split("::")[-1] for part in declarators(child(node, "declarator"))]
        self.functions["".join(names[-1:])].append(node)

    def _type_definition(self, node: Node) -> None:
        name = child(node, "name") or child(node, "declarator")
        self._aliases[text_of(name)] = self._kind(text_of(child(node, "type")))

    _alias_declaration = _type_definition

    def _kind(self, type_name: str) -> Kind:
        if type_name in self._aliases:
            return self._aliases[type_name]
        if re.search(r"\*|\b(vector|unique_ptr)\b", type_name):
            return "pointer"
        if _VECTOR_TYPE.search(type_name) and not _INTEGER_TYPE.search(type_name):  # counts and indices are not data
            return "vector"
        return "integer" if _INTEGER_TYPE.search(type_name) else "auto" if type_name == "auto" else "scalar"

    def _declaration(self, node: Node) -> Value:
        type_name, value = text_of(child(node, "type")), Value()
        is_const = any(part.type == "type_qualifier" and "const" in text_of(part) for part in node.children)
        self.facts.allocates |= bool(self._stack and re.search(r"\bvector < (float|double)", type_name))
        for declarator in node.children_by_field_name("declarator"):
            value = self.visit(child(declarator, "value"))
            variable = self._declare(type_name, declarator, value if is_const else value._replace(constant=None))
            if variable.elements > 1 and self._stack and not is_const:
                self.facts.arrays.append(variable)
        return value

    def _declare(self, type_name: str, declarator: Node | None, value: Value) -> Variable:
        parts = list(declarators(declarator))
        kind = "pointer" if any(part.type == "pointer_declarator" for part in parts) else self._kind(type_name)
        variable = Variable(value.kind if kind == "auto" else kind, len(self._loops) - 1, value)
        for part in parts:
            if part.type == "array_declarator":
                variable.elements *= self.visit(child(part, "size")).constant or UNKNOWN_LENGTH
        self._scope[text_of(parts[-1]) if parts else ""] = variable
        return variable

    # Statements

    def _compound_statement(self, node: Node) -> None:
        with self._block():
            self._children(node)

    def _return_statement(self, node: Node) -> None:
        self._returned.append(self._children(node))

    def _if_statement(self, node: Node) -> Value:
        test = self.visit(child(node, "condition"))
        branches = [child(node, "consequence"), child(node, "alternative")]
        if test.constant is not None:
            return self.visit(branches[not test.constant])
        return combine("?", [self.visit(branch) for branch in branches])

    _conditional_expression = _if_statement

    def _for_statement(self, node: Node) -> None:
        with self._block():
            start = self.visit(child(node, "initializer"))
            counters = list(self._scope.maps[0].values())
            loop = Loop(len(self._loops), frozenset(counters), from_zero=start.constant == 0)
            bounds = combine("", [start, self.visit(child(node, "condition")), *(c.value for c in counters)])
            loop.is_tile = any(
                outer.counters & bounds.sources and (outer.strided or bounds.clamped) for outer in self._loops
            )
            update = child(node, "update")
            loop.strided = "+=" in text_of(update) and self.visit(child(update, "right")).constant != 1
            self._loops[-1].has_inner = True
            self._loops.append(loop)
            self.facts.loops.append(loop)
            self.visit(child(node, "body"))
            self._loops.pop()

    _while_statement = _do_statement = _for_range_loop = _for_statement

    # Expressions

    def _number_literal(self, node: Node) -> Value:
        value = integer(text_of(node))
        return Value("scalar" if value is None else "integer", constant=value)

    _true = _false = _number_literal

    def _identifier(self, node: Node) -> Value:
        name = text_of(node)
        if (variable := self._scope.get(name)) is None:
            return Value(function=self.functions[name][0]) if name in self.functions else Value("integer")
        self._uses(variable.kind)
        value = variable.value
        return Value(variable.kind, value.shape, value.sources | {variable}, *value[3:])  # `_replace` is slow

    def _uses(self, kind: Kind) -> None:
        if kind == "vector" and self._stack:
            self.facts.uses_vectors = self._loops[-1].uses_vectors = True

    def _new_expression(self, node: Node) -> Value:
        self.facts.allocates |= bool(self._stack)
        return Value("pointer")

    def _lambda_expression(self, node: Node) -> Value:
        return Value(function=node)

    def _cast_expression(self, node: Node) -> Value:
        kind, value = self._kind(text_of(child(node, "type"))), self.visit(child(node, "value"))
        self._uses(self._kind(text_of(child(node, "type")).replace("*", "").replace("const", "").strip()))
        return value._replace(kind=kind)

    def _subscript_expression(self, node: Node) -> Value:
        values = [self.visit(part) for part in node.named_children]
        if text_of(child(node, "operator")) == "&":
            return values[0]._replace(kind="pointer")
        if values[0].kind in ("vector", "scalar", "integer"):  # a local array's element, or a vector's lane
            return values[0]._replace(constant=None)
        return Value("scalar", hash("load"), combine("", values).sources, loaded="scalar")

    _pointer_expression = _subscript_expression

    def _unary_expression(self, node: Node) -> Value:
        value, symbol = self._children(node), text_of(child(node, "operator"))
        known = value.constant
        return value._replace(constant=None if known is None else {"!": int(not known), "-": -known}.get(symbol))

    def _binary_expression(self, node: Node) -> Value:
        left, right = self.visit(child(node, "left")), self.visit(child(node, "right"))
        symbol = text_of(child(node, "operator"))
        if left.constant is not None and right.constant is not None and symbol in OPERATORS:
            return Value("integer", constant=int(OPERATORS[symbol](left.constant, right.constant)))
        truths = {bool(side.constant) for side in (left, right) if side.constant is not None}
        if symbol in ("&&", "||") and (symbol == "||") in truths:
            return Value("integer", constant=int(symbol == "||"))
        return self._operation(symbol, [left, right])

    def _operation(self, label: str, operands: list[Value]) -> Value:
        value = combine(label, operands, multiplies=label == "*" or bool(_MULTIPLY.match(label)))
        self._loops[-1].operations += value.kind in ("scalar", "vector")
        return value

    def _assignment_expression(self, node: Node) -> Value:
        target, symbol = child(node, "left"), text_of(child(node, "operator"))
        value, old = self.visit(child(node, "right")), self.visit(target)
        if symbol != "=":
            value = self._operation(symbol[:-1], [old, value])
        variable, loop = self._scope.get(text_of(target).split(" ")[0]), self._loops[-1]
        if variable is None or (variable.kind == "pointer" and target and target.type != "identifier"):
            loop.stored.append(value)
            return value
        if variable in value.sources and variable.depth < loop.depth and variable.kind in ("scalar", "vector"):
            loop.accumulators[variable] = value
        variable.value = value._replace(constant=None)
        return value

    def _call_expression(self, node: Node) -> Value:
        callee, listed = child(node, "function"), child(node, "arguments")
        nodes = listed.named_children if listed else []
        arguments = [self.visit(argument) for argument in nodes]
        receiver = child(callee, "argument")
        name = "." + plain_name(text_of(child(callee, "field"))) if receiver else plain_name(text_of(callee))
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
        overloads = self.functions.get(re.split(r"::|\.", name)[-1], [])
        usable = [function for function in overloads if function not in self._stack]
        return min(usable, key=lambda function: len(parameters(function)) != count, default=None)

    def _library_call(self, name: str, operands: list[Value], callee: Node | None) -> Value:
        is_vector = bool(_VECTOR_CALL.match(name) or _LOAD.match(name)) or self._aliases.get(name) == "vector"
        self._uses("vector" if is_vector else "auto")
        if _LOAD.match(name):
            return Value("vector", hash("load"), combine("", operands).sources, loaded="vector")
        if name == ".store" or _STORE.match(name):
            self._loops[-1].stored += [operand for operand in operands if operand.kind == "vector"]
            return Value()
        if operands and (_COPY.match(name) or name in self._aliases or name in ("int", "int64_t", "float", "double")):
            value = operands[-1 if "permutex" in name else 0]
            if "broadcast" in name and value.kind == "pointer":
                value = value._replace(loaded="scalar")
            kind = "vector" if is_vector else self._kind(text_of(callee)) if "cast" in name else value.kind
            return value._replace(kind=kind)
        if name in (".get", ".data", ".data_ptr") or "alloc" in name:
            return Value("pointer")
        value = self._operation(name, operands)
        return value._replace(kind="scalar" if "reduce" in name else "vector") if is_vector else value

    def _inline(self, function: Node, nodes: list[Node], arguments: list[Value]) -> Value:
        earlier = self._inlined[function.id, id(self._loops[-1])]
        if function in self._stack or len(earlier) >= _MAX_INLINED:
            return earlier[-1] if earlier else Value()
        outer_returned, self._returned = self._returned, []
        passed = [self._scope.get(text_of(node)) for node in nodes]
        self._stack.append(function)
        with self._block():
            for index, parameter in enumerate(parameters(function)):
                declarator, value = child(parameter, "declarator"), next(iter(arguments[index:]), Value())
                type_name = text_of(child(parameter, "type"))
                self._declare(type_name, declarator, value if type_name == "bool" else value._replace(constant=None))
                if (shared := next(iter(passed[index:]), None)) and ("&" in text_of(declarator) or shared.elements > 1):
                    self._scope[text_of([parameter, *declarators(declarator)][-1])] = shared
            self.visit(child(function, "body"))
        self._stack.pop()
        returned, self._returned = self._returned, outer_returned
        earlier.append(returned[0] if len(returned) == 1 else combine("return", returned))
        return earlier[-1]

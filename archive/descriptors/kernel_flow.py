"""Walk from the functions that Python calls into the work-group kernels that they launch, and record what each does."""

import contextlib
import re
from collections.abc import Collection

from tree_sitter import Node

from archive.descriptors import kernel_facts as marks
from archive.descriptors.c_facts import Value, Variable, combine
from archive.descriptors.c_flow import TooLongError
from archive.descriptors.c_nodes import child, plain_name, text_of
from archive.descriptors.c_preprocessor import Unit
from archive.descriptors.dialect import KERNEL, Dialect, Role
from archive.descriptors.kernel_facts import Kernel, KernelLoop
from archive.descriptors.kernel_memory import Address, MemoryWalker, marked, merged

_REGISTERS = re.compile(r"PYBIND11_MODULE|TORCH_LIBRARY")
_MATHS = re.compile(
    r"(?:__|native_|half_)?[fh]?2?(add|sub|mul|div|divide|fma|mad|dot|max|min|clamp|select|abs|r?sqrt|rcp|recip|pow[nr]?"
    r"|exp(?:2|10|m1)?|log(?:2|10|1p)?|a?(?:sin|cos|tan)h?|erfc?|normcdf|floor|ceil|round|saturate)[f2]?(?:_r[nzud])?"
)
# Languages spell one operation in several ways.
_SAME_AS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "divide": "/", "max": "?", "min": "?", "select": "?"}
_SAME_AS |= {"clamp": "?", "fma": "* +", "mad": "* +", "dot": "* +"}
_NOT_ARITHMETIC = {"<", "<=", ">", ">=", "==", "!=", "&&", "||"}
_MOST_STAGES = 8

_INDICES: dict[Role | None, list[Variable]] = {
    "thread": [marks.THREAD],
    "grid_size": [marks.GRID_SIZE],
    "uniform": [],
    "sub_group": [marks.SUB_GROUP],
    "whole_grid": [marks.WHOLE_GRID],
}
_RESULTS: dict[Role | None, list[Variable]] = {
    "matrix": [marks.MATRIX, marks.DATA],
    "scan": [marks.SCAN, marks.COLLECTIVE],
    "collective": [marks.COLLECTIVE],
}


def launched_kernels(unit: Unit, dialect: Dialect, entry_names: Collection[str] | None) -> list[Kernel]:
    """Start at the functions that `entry_names` name, or with None at all of them."""
    walker = _KernelWalker(unit, dialect)
    with contextlib.suppress(TooLongError):
        walker.visit(unit.root)
        for name, overloads in list(walker.functions.items()):
            if entry_names is None or name in entry_names or _REGISTERS.match(name):
                for function in overloads:
                    walker.enter(function)
    return walker.kernels


class _KernelWalker(MemoryWalker):
    """Control flow, arithmetic and calls."""

    def __init__(self, unit: Unit, dialect: Dialect) -> None:
        super().__init__(unit, dialect)
        self.kernels: list[Kernel] = []
        self._roles: dict[str, Role | None] = {}
        self._has_left = False  # a jump makes the rest of the block dead

    def _role(self, name: str) -> Role | None:
        if name not in self._roles:
            self._roles[name] = self._dialect.role(name)
        return self._roles[name]

    # Statements

    def _compound_statement(self, node: Node) -> None:
        with self._scope:
            for statement in node.named_children:
                self._has_left &= statement.type != "labeled_statement"
                if not self._has_left:
                    self.visit(statement)

    def _break_statement(self, node: Node) -> None:
        self._has_left = True

    _continue_statement = _break_statement

    def _return_statement(self, node: Node) -> None:
        self._returned.append(marked(self._children(node), *self._guard.sources))
        self._has_left = True

    def _switch_statement(self, node: Node) -> None:
        test, body = self.visit(child(node, "condition")).constant, child(node, "body")
        cases = body.named_children if body else []
        labels = [self.visit(child(case, "value")).constant for case in cases]  # None for `default`
        known = test is not None and (test in labels or labels.count(None) == 1)
        for case in cases[labels.index(test if test in labels else None) :] if known else cases:
            if not (known and self._has_left):
                self._has_left = False
                self.visit(case)
        self._has_left = False

    def _if_statement(self, node: Node) -> Value:
        test = self.visit(child(node, "condition"))
        branches = [child(node, "consequence"), child(node, "alternative")]
        if test.constant is not None:
            return self.visit(branches[not test.constant])
        outer, self._guard = self._guard, marked(self._guard, *test.sources)
        values = []
        for branch in branches:
            values.append(self.visit(branch))
            self._has_left = False
        self._guard = outer
        if marks.DATA in test.sources and node.type == "conditional_expression":
            return self._operation("?", [*values, test])
        chosen = next((value for value in values if marks.DATA in value.sources), merged(values))  # a masked load
        return marked(chosen, *merged([test, *values]).sources)._replace(constant=None)

    _conditional_expression = _if_statement

    def _for_statement(self, node: Node) -> None:
        with self._scope:
            self.visit(child(node, "initializer"))
            if (test := self.visit(child(node, "condition"))).constant == 0:
                self.visit(child(node, "body") if node.type == "do_statement" else None)
            else:
                self._repeat(node, test)
        self._has_left = False

    _while_statement = _do_statement = _for_range_loop = _for_statement

    def _repeat(self, node: Node, test: Value) -> None:
        update = text_of(child(node, "update"))
        stepped = re.findall(r"(\w+) (?:\+\+|--|\S*=)|(?:\+\+|--) (\w+)", update)
        counters = frozenset(filter(None, (self._scope.get(before or after) for before, after in stepped)))
        loop = KernelLoop(len(self._loops), counters, doubles=bool(re.search(r"(<<|>>|\*|/)(=| [12]$)", update)))
        self.kernel.loops.append(loop)
        self.kernel.effects |= test.sources
        self._loops.append(loop)
        self._open.append(loop)
        self.visit(child(node, "body"))
        self.visit(child(node, "update"))
        self._loops.pop()
        self._open.pop()

    # Arithmetic

    def _named(self, name: str) -> Value:
        if name not in self._scope and (role := self._role(name)) in _INDICES:
            return marked(Value("integer"), *_INDICES[role])
        return super()._named(name)

    def _template_function(self, node: Node) -> Value:
        return self._named(text_of(child(node, "name")))

    def _operation(self, label: str, operands: list[Value]) -> Value:
        value = merged(operands)._replace(loaded=None, product=None, constant=None)
        if value.kind != "pointer":
            value = value._replace(place=None, access=None)
        if marks.DATA not in value.sources:
            return marked(value, *self._index_marks(label, operands))
        if label in _NOT_ARITHMETIC or value.kind in ("integer", "pointer"):
            return value
        factors = [operand for operand in operands[:2] if operand.loaded]
        if label[0] == "*" and len(factors) == 2 and factors[0].sources != factors[1].sources:
            value = value._replace(product="tile" if any(f.loaded == "tile" for f in factors) else "scalar")
            self._note_product(*factors)
        elif label in ("+", "-"):
            value = value._replace(product=combine("", operands[::-1]).product)
        return marked(value, *(self.kernel.operations.setdefault(part, Variable("auto", 0)) for part in label.split()))

    def _note_product(self, left: Value, right: Value) -> None:
        """A factor is shared if it meets a second partner, or stays while a loop changes its partner."""
        for loop in self._open[-1:]:
            meets_another = any(loop.partners.setdefault(a, b) != b for a, b in ((left, right), (right, left)))
            if meets_another or loop.counters & (left.sources ^ right.sources):
                for outer in self._open:
                    outer.shares_factors = True

    def _index_marks(self, label: str, operands: list[Value]) -> list[Variable]:
        if len(operands) != 2:
            return []
        left, right = operands
        if marks.THREAD in left.sources | right.sources:
            looks_back = label == "-" and any(loop.doubles and loop.counters & right.sources for loop in self._open)
            return [marks.BEHIND] if looks_back and marks.THREAD not in right.sources else []
        flips = (label in ("^", "&") and right.constant == 1) or (label in ("-", "^") and left.constant == 1)
        return [marks.STAGE] if flips or (label == "%" and 1 < (right.constant or 0) <= _MOST_STAGES) else []

    def _assignment_expression(self, node: Node) -> Value:
        target, symbol = child(node, "left"), text_of(child(node, "operator"))
        value, variable = self.visit(child(node, "right")), self._scope.get(text_of(target))
        if variable and variable.value.access == "atomic":
            return self._atomic([variable.value, value])
        address = self._address(target)
        if variable and self._open and variable.kind == "integer" and marks.GRID_SIZE in value.sources:
            # Threads that stride alone are an ordinary flat kernel. It takes a whole group to be persistent.
            strides = symbol == "+=" or variable in value.sources
            if strides and (self._open[-1].cooperates or marks.THREAD not in variable.value.sources):
                self.kernel.effects.add(marks.ACROSS_GROUPS)
        if symbol != "=":
            value = self._operation(
                symbol[:-1], [self._named(text_of(target)) if variable else self._read(address), value]
            )
        elif variable and {variable, marks.DATA} <= self._guard.sources:  # `if (v < 0) v = 0` selects, as `?:` does
            value = self._operation("?", [value, self._named(text_of(target))])
        self._write(address, value)
        return value

    # Calls

    def _call_expression(self, node: Node) -> Value:
        callee, listed = child(node, "function"), child(node, "arguments")
        nodes = listed.named_children if listed else []
        operands = [self.visit(argument) for argument in nodes]
        receiver = child(callee, "argument") if callee and callee.type == "field_expression" else None
        written = text_of(child(callee, "field") if receiver else callee).removeprefix("template ")
        name = "." * bool(receiver) + plain_name(written).rpartition("::")[2]
        function = self._resolve(name, callee, len(nodes))
        is_built_in = (receiver or "::" in written) and (self._role(name) or _MATHS.fullmatch(name))
        if function and (function in self._methods or not is_built_in):
            with self._scope:
                self._bind_template(function, callee)
                if owner := self._scope.get(text_of(receiver)) if receiver else None:
                    for member in self._methods.get(function, ()):
                        self._scope.bind(member, owner)
                return self._inline(function, nodes, operands)
        if name in self._functors:
            return Value(function=self._functors[name])
        if receiver:
            operands.insert(0, self.visit(receiver))
        if (role := self._role(name)) == "launch":
            # The parameters are the work-item, and then the reducers.
            arguments = [marked(Value("integer"), marks.THREAD), *[Value(access="atomic")] * len(nodes)]
            for function in [operand.function for operand in operands if operand.function][-1:]:
                self._launch(function, arguments)
            return Value()
        for function in [operand.function for operand in operands if operand.function]:
            operands.append(self._inline(function, [], []))
        if name in ("static_cast", "reinterpret_cast", "const_cast") or name in self._aliases:
            return self._typed(written.partition("<")[2][:-1] or name, merged(operands))
        is_statement = node.parent is not None and node.parent.type == "expression_statement"
        return self._built_in(name, role, operands, is_statement)

    def _compound_literal_expression(self, node: Node) -> Value:
        functor = self._functors.get(plain_name(text_of(child(node, "type"))))
        return self._cast_expression(node)._replace(function=functor)

    def _bind_template(self, function: Node, callee: Node | None) -> None:
        names, arguments = child(function.parent, "parameters"), child(callee, "arguments")
        if not names or not arguments:
            return
        for parameter, argument in zip(names.named_children, arguments.named_children, strict=False):
            if declarator := child(parameter, "declarator"):
                is_name = argument.type == "type_descriptor"
                self._declare("int", declarator, self._named(text_of(argument)) if is_name else self.visit(argument))
            else:
                self._aliases[text_of(parameter).partition(" =")[0].rpartition(" ")[2]] = self._kind(text_of(argument))

    def _inline(self, function: Node, nodes: list[Node], arguments: list[Value]) -> Value:
        if self.kernel is self._host and any(text_of(part) == KERNEL for part in function.children[:-1]):
            self._launch(function, [])
            return Value()
        earlier = self._inlined[function.id, id(self._loops[-1])]
        known = len(earlier)
        value = super()._inline(function, nodes, arguments)
        self._has_left = False
        return value if len(earlier) > known else marked(value, *merged(arguments).sources)

    def _launch(self, function: Node, arguments: list[Value]) -> None:
        around = self.kernel, self._open, self._guard
        self.kernel, self._open, self._guard = Kernel(), [], Value()
        self.kernels.append(self.kernel)
        self._inline(function, [], arguments)
        self.kernel, self._open, self._guard = around

    def _built_in(self, name: str, role: Role | None, operands: list[Value], is_statement: bool) -> Value:
        value = merged(operands)._replace(constant=None, function=None)
        if role in _INDICES:
            return marked(Value("integer"), *_INDICES[role])
        if role == "local":
            self._tiles.add(tile := Variable("scalar", 0))
            return Value("pointer", place=tile)
        if role == "atomic":
            return self._atomic(operands)
        if role in ("barrier", "pipeline"):
            self._synchronise(role, value)
            return value
        if maths := _MATHS.fullmatch(name):
            return self._operation(_SAME_AS.get(maths[1], maths[1]), operands)
        if role in ("load", "store", "wide_load", "wide_store"):
            return self._transfer(role, operands, is_statement)
        if role in _RESULTS:
            value = marked(value, *_RESULTS[role])._replace(kind="scalar", place=None, loaded=None)
            value = value._replace(product="tile" if role == "matrix" else None)
            for loop in self._open:
                loop.cooperates = True
                loop.shares_factors |= role == "matrix"
        for operand in operands if is_statement else ():  # with no result, it must work through its arguments
            is_factor = role == "matrix" and operand.loaded
            if operand.kind == "pointer" or (operand.place and operand.kind != "integer" and not is_factor):
                self._write(Address(Value(place=operand.place)), value)
        return value._replace(access="atomic") if name == "atomic_ref" else value

    def _transfer(self, role: Role, operands: list[Value], is_statement: bool) -> Value:
        """A load or a store through the last pointer, which may come before or after the value."""
        pointer = next((operand for operand in reversed(operands) if operand.kind == "pointer"), None)
        others = [operand for operand in operands if operand is not pointer]
        if pointer is None:
            return merged(operands)
        pointer = marked(pointer, *merged([other for other in others if other.kind == "integer"]).sources)
        address = Address(pointer._replace(access="wide") if role.startswith("wide") else pointer)
        others = [other for other in others if other.kind != "integer"]
        if role.endswith("store"):
            self._write(address, merged(others))
            return Value()
        value = self._read(address)
        for other in others if is_statement else ():
            if other.place:
                self._write(Address(Value(place=other.place)), value)
        return value

    def _atomic(self, operands: list[Value]) -> Value:
        target = operands[0] if operands else Value()
        self._write(Address(target._replace(access="atomic")), merged(operands)._replace(place=None))
        return self._read(Address(target._replace(access=None)))

    def _synchronise(self, role: Role, operands: Value) -> None:
        if role == "pipeline":
            self.kernel.effects.add(marks.PIPELINE)
            for tile in operands.sources & self._tiles:
                self.kernel.inputs[tile] |= operands.sources
        elif marks.SUB_GROUP not in operands.sources:
            self.kernel.effects.add(marks.ACROSS_GROUPS if marks.WHOLE_GRID in operands.sources else marks.BARRIER)
            for loop in self._open:
                loop.cooperates = True

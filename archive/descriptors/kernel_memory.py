"""Follow a work-group kernel's values through private, local and global memory."""

import re
from typing import NamedTuple

from tree_sitter import Node

from archive.descriptors import kernel_facts as marks
from archive.descriptors.c_facts import Kind, Value, Variable, combine
from archive.descriptors.c_flow import UNKNOWN_LENGTH, Walker
from archive.descriptors.c_nodes import child, declarators, plain_name, text_of
from archive.descriptors.c_preprocessor import Unit
from archive.descriptors.dialect import CALL_OPERATOR, Dialect
from archive.descriptors.kernel_facts import Kernel, KernelLoop

_INTEGER = re.compile(r"\b(u?int\d*(_t)?|u?long|u?short|unsigned|size_t|ptrdiff_t|bool|u?char|id)\b")
_DEREFERENCE = ("pointer_expression", "*")
_ROW = "[]"  # the part of an array that too few indices give


class Address(NamedTuple):
    """`pointer` has the place, and the sources of the index. `part` is None if all of a variable is meant."""

    pointer: Value
    part: str | None = ""


def marked(value: Value, *added: Variable) -> Value:
    return value._replace(sources=value.sources.union(added))


def merged(values: list[Value]) -> Value:
    """One value that stands for several, and points where the first pointer among them does."""
    if len(values) == 1:
        return values[0]
    pointer = next((value for value in values if value.kind == "pointer"), Value())
    loaded = values[0].loaded if values and all(value.loaded for value in values) else None
    return combine("", values)._replace(place=pointer.place, access=pointer.access, loaded=loaded)


class MemoryWalker(Walker):
    """Declarations, reads and writes. What the host does goes to a `kernel` that is thrown away."""

    def __init__(self, unit: Unit, dialect: Dialect) -> None:
        super().__init__(unit)
        self.kernel = self._host = Kernel()
        self._dialect = dialect
        self._open: list[KernelLoop] = []
        self._guard = Value()  # the conditions around the present statement
        self._tiles: set[Variable] = set()
        self._references: set[Variable] = set()
        self._ranks: dict[Variable, int] = {}
        self._record_types: set[str] = set()
        self._records: set[Variable] = set()  # structures of several statistics
        self._functors: dict[str, Node] = {}
        self._methods: dict[Node, list[str]] = {}  # each with the data members of its structure

    # Types and declarations

    def _kind(self, type_name: str) -> Kind:
        if "*" in re.sub("<.*>", "", type_name) or re.search(r"_ptr <|[aA]ccessor", type_name):
            return "pointer"
        if (width := re.search(r"[<,] (\w+) >$", type_name)) and self._is_one(width[1]):
            type_name = "float"  # a vector whose width is tuned down to one lane
        if (name := plain_name(re.sub(r"\b(const|struct|typename)\b|&", "", type_name))) in self._aliases:
            return self._aliases[name]
        if re.search(rf"\b__m256\b|{self._dialect.vector}", type_name):
            return "vector"
        return "auto" if name == "auto" else "integer" if _INTEGER.search(re.sub("<.*>", "", type_name)) else "scalar"

    def _is_one(self, word: str) -> bool:
        return word == "1" or (word in self._scope and self._scope[word].value.constant == 1)

    def _typed(self, type_name: str, value: Value) -> Value:
        if (kind := self._kind(type_name)) != "pointer":
            return value if kind == "auto" else value._replace(kind=kind)
        target = self._kind(re.sub(r"\*|\b(volatile|_Atomic)\b|_ptr <|[aA]ccessor", "", type_name).strip())
        if target != "auto":
            value = value._replace(access="wide" if target == "vector" else None)
        return value._replace(kind=kind)

    def _type_definition(self, node: Node) -> None:
        super()._type_definition(node)
        if (kind := child(node, "type")) and child(kind, "body"):
            self._struct_specifier(kind, text_of(child(node, "declarator")))

    _alias_declaration = _type_definition

    def _struct_specifier(self, node: Node, alias: str = "") -> None:
        name, body = alias or text_of(child(node, "name")), child(node, "body")
        members = body.named_children if body else []
        self.visit(body)
        fields = [
            text_of(declarator)
            for member in members
            if member.type == "field_declaration" and self._kind(text_of(child(member, "type"))) != "integer"
            for declarator in member.children_by_field_name("declarator")
            if declarator.type in ("field_identifier", "array_declarator")
        ]
        for member in members:
            method = member.named_children[-1] if member.type == "template_declaration" else member
            self._methods[method] = [field.split(" ")[0] for field in fields]
            if method in self.functions.get(CALL_OPERATOR, ()):
                self._functors[name] = method
        if len(fields) >= 4 or "[" in "".join(fields):
            self._aliases[name] = "vector"
        elif len(fields) > 1:
            self._record_types.add(name)

    _class_specifier = _union_specifier = _struct_specifier

    def _field_declaration(self, node: Node) -> None:
        """Other members need no record: an unknown name that is indexed is taken for global memory."""
        if child(node, "default_value") or re.search(self._dialect.local, text_of(child(node, "type"))):
            value = self.visit(child(node, "default_value"))
            value = value if "constexpr" in text_of(node) else Value()
            self._declare(text_of(child(node, "type")), child(node, "declarator"), value)

    def _declare(self, type_name: str, declarator: Node | None, value: Value) -> Variable:
        parts = list(declarators(declarator))
        name = text_of(parts[-1]) if parts else ""
        owner = declarator.parent if declarator else None
        qualifiers = [text_of(part) for part in (owner.children if owner else ()) if part.type == "type_qualifier"]
        is_parameter = owner is not None and "parameter" in owner.type
        shapes = [part.type for part in parts]
        if shapes[:1] == ["function_declarator"]:  # the parser cannot tell `T a(b)` from a prototype
            words = text_of(child(declarator, "parameters")).split()
            value = merged([self._named(word) for word in words if word in self._scope])
        points = "pointer_declarator" in shapes or (is_parameter and "array_declarator" in shapes)
        value = self._typed(type_name + " *" * points, value)
        variable = Variable(value.kind, len(self._open))
        sizes = [child(part, "size") for part in parts if part.type == "array_declarator"]
        for size in () if points else sizes:
            variable.elements *= self.visit(size).constant or UNKNOWN_LENGTH
            self._ranks[variable] = len(sizes)
        if re.search(self._dialect.local, " ".join([*qualifiers, type_name])) and not value.place:
            self._tiles.add(variable)
            value = value._replace(place=variable)
        elif "atomic_ref" in type_name:
            value = value._replace(access="atomic")
        elif "reference_declarator" in shapes:
            self._references.add(variable)
        elif variable in self._ranks or not (value.kind == "pointer" or is_parameter or self.kernel is self._host):
            value = value._replace(place=value.place if value.access == "atomic" else variable)
        if type_name in self._record_types:
            self._records.add(variable)
        variable.value = value._replace(function=self._functors.get(plain_name(type_name), value.function))
        self.kernel.inputs[variable] |= value.sources
        self._scope.bind(name, variable)
        return variable

    # Reads

    def _identifier(self, node: Node) -> Value:
        return self._named(text_of(node))._replace(shape=hash(node.text))

    def _named(self, name: str) -> Value:
        if (variable := self._scope.get(name)) is None:
            return Value("integer", function=next(iter(self.functions.get(name, ())), None))
        if variable in self._ranks:
            return Value("pointer", sources=frozenset([variable]), place=variable)
        for loop in self._open:
            loop.read_first.setdefault(variable, True)
        return variable.value._replace(kind=variable.kind, sources=variable.value.sources | {variable})

    def _address(self, node: Node | None) -> Address:
        """Where an expression such as `a[i][j].x` or `*p` lies."""
        indices: list[Value] = []
        part = None
        while node:
            symbol = text_of(child(node, "operator"))
            if node.type == "subscript_expression" or symbol == "->" or (node.type, symbol) == _DEREFERENCE:
                indices.append(self.visit(child(node, "indices")))
            elif node.type not in ("field_expression", "parenthesized_expression"):
                break
            part = part or text_of(child(node, "field")) or None
            node = child(node, "argument") or next(iter(node.named_children), None)
        variable = self._scope.get(text_of(node)) if node and node.type == "identifier" else None
        if variable and variable.kind != "pointer" and variable not in self._ranks:
            is_own = variable not in self._references and (not indices or variable.kind == "vector")
            base = Value(place=variable if is_own else variable.value.place)
        else:
            base = self.visit(node)
            if variable and not indices:
                base = base._replace(place=variable, sources=frozenset())
            elif not indices or base.kind == "vector":
                return Address(base._replace(kind="scalar"), part)
        sources = base.sources.union(*(index.sources for index in indices))
        if variable and len(indices) < self._ranks.get(variable, 0) and indices:
            return Address(base._replace(sources=sources), _ROW)
        return Address(base._replace(kind="pointer", sources=sources), part or ("" if indices else None))

    def _subscript_expression(self, node: Node) -> Value:
        address = self._address(node)
        if address.part == _ROW or address.pointer.kind != "pointer":
            return address.pointer
        return self._read(address)._replace(shape=hash(node.text))

    def _field_expression(self, node: Node) -> Value:
        value = self._subscript_expression(node)
        return value._replace(kind="scalar") if value.kind == "vector" else value

    def _pointer_expression(self, node: Node) -> Value:
        if text_of(child(node, "operator")) == "*":
            return self._subscript_expression(node)
        pointer = self._address(child(node, "argument")).pointer
        return marked(pointer._replace(kind="pointer"), *filter(None, [pointer.place]))

    def _cast_expression(self, node: Node) -> Value:
        return self._typed(text_of(child(node, "type")), self.visit(child(node, "value")))

    _compound_literal_expression = _cast_expression

    def _initializer_list(self, node: Node) -> Value:
        return merged([self.visit(part) for part in node.named_children])

    _argument_list = _comma_expression = _subscript_argument_list = _initializer_list

    def _read(self, address: Address) -> Value:
        pointer, place = address.pointer, address.pointer.place
        sources = pointer.sources.difference(self.kernel.operations.values())
        kind: Kind = "vector" if pointer.access == "wide" else "scalar"
        if place is None:
            value = Value(kind, sources=sources | {marks.DATA}, loaded="scalar")
            return marked(value, marks.WIDE) if pointer.access == "wide" else value
        if place in self._tiles:
            value = Value(kind, sources=sources | {marks.DATA, place}, loaded="tile", place=place)
            return marked(value, marks.SCAN) if marks.BEHIND in sources else value
        for loop in self._open:
            loop.read_first.setdefault(place, True)
        return marked(place.value._replace(kind=place.kind, constant=None, place=place), place, *sources)

    # Writes

    def _write(self, address: Address, value: Value) -> None:
        pointer, place = address.pointer, address.pointer.place
        sources = value.sources | self._guard.sources | pointer.sources.difference(self.kernel.operations.values())
        (self.kernel.inputs[place] if place else self.kernel.effects).update(sources)
        if place is None:
            if pointer.access:
                self.kernel.effects.add(marks.WIDE if pointer.access == "wide" else marks.ACROSS_GROUPS)
            for loop in self._open[-1:]:
                loop.written_out.add(value.place)
        elif place in self._tiles:
            self._write_tile(place, pointer.sources, value)
        else:
            self._write_private(place, address, value)

    def _write_tile(self, tile: Variable, index: frozenset[Variable], value: Value) -> None:
        """A slot for each sub-group's result is how a collective is spelt where the language has none built in."""
        is_swept = any(loop.counters & index for loop in self._open)
        if is_swept or (marks.THREAD in index and marks.COLLECTIVE not in value.sources):
            self.kernel.inputs[tile].add(marks.TILE)
        if marks.STAGE in index and value.loaded == "scalar":
            for loop in self._open:
                loop.staged.add(tile)
        is_moved = value.place is tile and marks.DATA not in self._guard.sources
        if is_moved and any(loop.doubles for loop in self._open):  # the down-sweep of Blelloch's scan
            self.kernel.inputs[tile].add(marks.SCAN)

    def _write_private(self, variable: Variable, address: Address, value: Value) -> None:
        old = variable.value
        is_data = marks.DATA in value.sources and variable.kind in ("scalar", "vector", "auto")
        for loop in self._open[variable.depth :]:
            is_carried = loop.read_first.setdefault(variable, False) and not loop.counters & address.pointer.sources
            if is_carried and is_data and variable in value.sources and not value.loaded:
                loop.accumulators[variable] = value
                operations = value.sources.intersection(self.kernel.operations.values())
                loop.statistics[variable, address.part or ""] = operations
                if variable in self._records and address.part is None:
                    loop.statistics[variable, "rest"] = frozenset()
            elif is_carried and is_data and old.loaded == value.loaded == "scalar":  # fetched for the next turn
                self.kernel.inputs[variable].add(marks.PIPELINE)
        if address.part is not None:
            value = marked(value, *old.sources)
        if variable.kind != "pointer":
            value = value._replace(place=old.place)
        variable.value = value._replace(constant=None, access=old.access)

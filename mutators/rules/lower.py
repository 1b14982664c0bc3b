"""Translate loop nests from `at::vec` to kernelfarm/simd.h: inline maths, cheaper maxima and block sums for Welford.

The result is a small language with unique names and no hidden effects, which the other rules rely on.
"""

import re
from collections import Counter
from dataclasses import replace

from mutators.rules.access import changed, is_lowered
from mutators.rules.context import Context
from mutators.rules.syntax import (
    Block,
    Body,
    Compound,
    Do,
    Expr,
    For,
    Let,
    Raw,
    Set,
    Statement,
    atom,
    binary,
    call,
    chain,
    exprs,
    integer,
    lines,
    mentions,
    names,
    rewrite,
    rewrite_bodies,
    rewrite_exprs,
    substitute,
    text,
    walk,
    with_exprs,
)

VEC = "kf::vec"
_ZERO, _ONE = atom("0.0f"), atom("1.0f")
_METHODS = {name: f"kf::{name}" for name in ("exp", "log", "tanh", "erf", "sqrt", "abs")}
_METHODS |= {"log1p": "vec_log1p", "expm1": "vec_expm1"}
_FUNCTIONS = {
    "at::vec::maximum": "kf::max",
    "at::vec::minimum": "kf::min",
    "at::vec::clamp_min": "kf::max",
    "at::vec::clamp_max": "kf::min",
    "fmadd": "kf::fma",
    "at::vec::fmadd": "kf::fma",
    "max_propagate_nan": "scalar_max",
    "min_propagate_nan": "scalar_min",
    "c10::convert<float>": "float",
    "c10::convert<int64_t>": "int64_t",
}
_REDUCTIONS = {"x + y": "kf::reduce_sum", "at::vec::maximum(x, y)": "kf::reduce_max"}
_REDUCTIONS |= {"at::vec::minimum(x, y)": "kf::reduce_min"}
_TYPES = {
    "Vec": VEC,
    "at::vec::VecMask<float,1>": "auto",
    "Welford<Vec>": f"Moments<{VEC}>",
    "Welford<float>": "Moments<float>",
}
_OWN_METHODS = ("add", "total", "settle", "merge", "merge_lanes")
_LONGEST_INLINED = 60
_LARGEST_ON_STACK = 65536


class _Unsupported(Exception):
    pass


def lower(body: Body, context: Context) -> Body:
    """Each nest is translated wholly or not at all."""
    aliases = {s.name: s.value for s in body if isinstance(s, Let) and s.value and s.value.text in context.buffers}
    if any(isinstance(statement, Raw) and aliases.keys() & set(mentions([statement])) for statement in walk(body)):
        context.overlapping = True
    else:
        body = substitute(tuple(s for s in body if not (isinstance(s, Let) and s.name in aliases)), aliases)

    def nest(statement: Statement) -> Statement:
        if isinstance(statement, Block) and statement.pragma.startswith("omp parallel"):
            return replace(statement, body=tuple(map(nest, _with_stack_buffers(statement.body))))
        if isinstance(statement, Block) and (on_stack := _with_stack_buffers(statement.body)) != statement.body:
            return replace(statement, body=tuple(map(nest, on_stack)))
        if not isinstance(statement, Compound) or is_lowered((statement,)):
            return statement
        taken = set(context.taken)
        try:
            return tidy(_Lowering(context).body((statement,), {}))[0]
        except _Unsupported:
            context.taken.intersection_update(taken)
            return statement

    return rewrite_bodies(tuple(map(nest, body)), _spliced)


def _spliced(body: Body) -> Body:
    """Without the bare blocks that need no scope. Those of an unrolled loop do, as each declares the same names."""
    groups = [s.body if isinstance(s, Block) and not s.pragma and is_lowered(s.body) else (s,) for s in body]
    declared = Counter(s.name for group in groups for s in group if isinstance(s, Let))
    return tuple(
        statement
        for whole, group in zip(body, groups, strict=True)
        for statement in ((whole,) if any(isinstance(s, Let) and declared[s.name] > 1 for s in group) else group)
    )


def inline_maths(body: Body, context: Context) -> Body:
    """For the nests that stay with `at::vec`, whose own functions are calls to a library."""

    def inlined(expr: Expr) -> Expr:
        known = expr.kind == "method" and expr.text in ("exp", "log", "tanh", "erf")
        return call(f"inline_{expr.text}", *expr.args) if known else expr

    return rewrite_exprs(body, inlined) if context.lanes >= 8 else body


def is_vec(expr: Expr, vectors: set[str]) -> bool:
    if expr.kind == "call":
        return expr.text.startswith(("kf::", "vec_")) and not expr.text.startswith("kf::reduce_")
    if expr.kind == "atom":
        return expr.text in vectors
    return any(is_vec(argument, vectors) for argument in (expr.args[:1] if expr.kind == "index" else expr.args))


def vector_names(body: Body) -> set[str]:
    return {statement.name for statement in walk(body) if isinstance(statement, Let) and statement.type == VEC}


def tidy(body: Body) -> Body:
    """Without the variables that nothing reads, and with each short value that is used once written in its place."""
    uses = Counter(mentions(body))
    live = rewrite(body, lambda s: [] if isinstance(s, Let) and not uses[s.name] else [s])
    return tidy(live) if live != body else rewrite_bodies(body, lambda statements: _inlined(statements, uses))


def _inlined(body: Body, uses: Counter[str]) -> Body:
    kept, pending = [], list(body)
    while pending:
        let = pending.pop(0)
        if isinstance(let, Let) and let.value and let.type in (VEC, "auto") and uses[let.name] == 1:
            at = next((at for at, other in enumerate(pending) if let.name in mentions([other])), None)
            if (
                at is not None
                and not isinstance(pending[at], Compound)
                and len(text(let.value)) <= _LONGEST_INLINED
                and not changed(tuple(pending[: at + 1])) & {let.name}
                and not changed(tuple(pending[:at])) & names(let.value)
            ):
                pending[at] = substitute((pending[at],), {let.name: let.value})[0]
                continue
        kept.append(let)
    return tuple(kept)


def _with_stack_buffers(body: Body) -> Body:
    """Inductor's row buffers, moved from the heap into the loop whose every iteration fills them."""
    match body:
        case (
            Let("std::unique_ptr<float []>", owner, Expr(args=(size,))),
            Let("float*", name, Expr("method", "get", (Expr(text=source),))),
            *rest,
        ) if owner == source and (integer(size) or _LARGEST_ON_STACK + 1) <= _LARGEST_ON_STACK:
            others = _with_stack_buffers(tuple(rest))
            users = [statement for statement in others if name in mentions([statement])]
            if len(users) == 1 and isinstance(users[0], For):
                inner = chain(users[0])[-1]
                array = Let("alignas(64) float", name, size=atom(integer(size)))
                return rewrite(others, lambda s: [replace(inner, body=(array, *inner.body)) if s == inner else s])
        case (first, *rest):
            return (first, *_with_stack_buffers(tuple(rest)))
    return body


def _splat(value: Expr) -> Expr:
    return call("kf::splat", value)


def _as_floats(mask: Expr) -> Expr:
    return Expr("select", "", (mask, _splat(_ONE), _splat(_ZERO)))


class _Lowering:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.vectors: set[str] = set()
        self.helpers: set[str] = set()

    def body(self, body: Body, outer: dict[str, str]) -> Body:
        """`outer` maps the names in scope to their new names."""
        scope, lowered = dict(outer), []
        for statement in body:
            if isinstance(statement, Raw):
                raise _Unsupported
            if isinstance(statement, Let) and "WelfordHelper<" in statement.type:
                self.helpers.add(statement.name)
                continue
            new = with_exprs(statement, lambda expr: self.expr(expr, scope))
            if isinstance(new, Compound):
                new = replace(new, body=self.body(new.body, scope))
                new = replace(new, pragma="") if isinstance(new, For) and new.pragma == "GCC ivdep" else new
            elif isinstance(new, Let):
                new = self.declaration(new, scope)
            elif isinstance(new, Set) and new.value.text == "welford_combine":
                new = self.welford(new.target, *new.value.args)
            if not isinstance(new, Compound) and re.search(
                r"at::vec|\bVec\b|[wW]elford|decltype", "".join(lines((new,)))
            ):
                raise _Unsupported
            lowered.append(new)
        if any(expr.kind == "method" and expr.text not in _OWN_METHODS for expr in exprs(lowered)):
            raise _Unsupported
        return tuple(lowered)

    def declaration(self, let: Let, scope: dict[str, str]) -> Let:
        kind, value = _TYPES.get(let.type, let.type), let.value
        if found := re.fullmatch(r"CascadeSumHelper<(Vec|float), \d+>", kind):
            kind, value = f"BlockSum<{_TYPES.get(found[1], found[1])}>", None
        vector = kind == VEC or (kind == "auto" and value is not None and is_vec(value, self.vectors))
        if vector and value and self.is_mask(value):
            stem = "mask"
        else:
            kind = VEC if vector else kind
            stem = "row" if let.size else "acc" if let.type != "auto" else "v" if vector else "s"
        if let.name not in ("tid", "max_threads"):
            scope[let.name] = self.context.fresh(stem)
        name = scope.get(let.name, let.name)
        if vector:
            self.vectors.add(name)
        return Let(kind, name, value, let.size)

    def is_mask(self, expr: Expr) -> bool:
        if expr.kind == "atom":
            return expr.text.startswith("mask")
        return expr.kind in ("binary", "unary") and expr.text not in ("+", "-", "*", "/")

    def welford(self, target: Expr, accumulator: Expr, *rest: Expr) -> Statement:
        helped = bool(rest) and rest[-1].text == "&" and rest[-1].args[0].text in self.helpers
        match rest[:-1] if helped else rest:
            case _ if target != accumulator:
                raise _Unsupported
            case ():
                return Do(Expr("method", "settle", (target,)))
            case (Expr("call", "welford_vec_reduce_all", (other,)),):
                return Do(Expr("method", "merge_lanes", (target, other)))
            case (Expr("index", _, (Expr(text=array), _)) as other,) if array.startswith("row"):
                return Do(Expr("method", "merge", (target, other)))
            case arguments if helped:
                return Do(Expr("method", "add", (target, *arguments)))
        raise _Unsupported

    def expr(self, expr: Expr, scope: dict[str, str]) -> Expr:
        args = tuple(self.expr(argument, scope) for argument in expr.args)
        name = expr.text
        if name.endswith(("_masked_reduce", "_combine")):  # a count of lanes, as a plain number
            args = tuple(atom(n) if a.text == "int64_t" and (n := integer(a.args[0])) else a for a in args)
        if expr.kind == "call" and (found := re.fullmatch(r"decltype\((\w+)\)(::\w+)?", name)):
            if scope.get(found[1]) in self.vectors:
                name = "Vec" + (found[2] or "")
            elif not found[2] and all(kind.endswith("float*") for kind in self.context.buffers.values()):
                # In a kernel of floats, a scalar is cast only to its own type, or from a literal that meets it.
                return args[0] if integer(args[0]) is None else atom(f"{integer(args[0])}.0f")
        match expr.kind, name, args:
            case "atom", _, _:
                return atom(scope.get(name, name))
            case "call", "Vec", (value,):
                number = integer(value)
                return (
                    value
                    if is_vec(value, self.vectors)
                    else call("kf::splat", value if number is None else atom(f"{number}.0f"))
                )
            case "call", "Vec::loadu", (address, *count):
                return call("kf::load", address, *self.partial(count))
            case "method", "store", (value, address, *count) if not self.is_mask(value):
                return call("kf::store", address, value, *self.partial(count))
            case "call", "Vec::blendv", (otherwise, then, mask) if self.is_mask(mask):
                return Expr("select", "", (mask, then, otherwise))
            case "call", "at::vec::VecMask<float,1>", (mask,) if self.is_mask(mask):
                return mask
            case "method", "template cast<float,1>" | "template cast<int32_t,1>", (mask,) if self.is_mask(mask):
                return mask
            case "call", "at::vec::VecMask<float,1>::from", (flag,) if not is_vec(flag, self.vectors):
                return binary(_splat(call("float", flag)), "!=", _ZERO)
            case "call", "any_masked_reduce", (seen, mask, count):
                within = binary(call("kf::first", count, _splat(_ONE), _splat(_ZERO)), "!=", _ZERO)
                return binary(seen, "|", binary(mask, "&", within))
            case "method", "all_zero", (mask,) if self.is_mask(mask):
                return binary(call("kf::reduce_sum", _as_floats(mask)), "==", _ZERO)
            case "method", "to<float,1>", (mask,) if self.is_mask(mask):
                return _as_floats(mask)
            case "method", "neg", (value,):
                return Expr("unary", "-", args)
            case "method", "reciprocal" | "rsqrt", (value,):
                return binary(_ONE, "/", call("kf::sqrt", value) if name == "rsqrt" else value)
            case "method", _, (value,) if name in _METHODS:
                return call(_METHODS[name], value)
            case "call", "at::vec::vec_reduce_all<float, 1>", (Expr(text=combine), value):
                operation = combine.partition("return ")[2].partition(";")[0]
                return call(_REDUCTIONS.get(operation, name), value)
            case "call", "sum_masked_reduce", (total, value, count):
                return call("kf::first", count, binary(total, "+", value), total)
            case "call", "max_masked_reduce" | "min_masked_reduce", (total, value, count):
                return call("kf::first", count, call(f"kf::{name[:3]}", total, value), total)
            case "call", "cascade_sum_combine", (value, *count, Expr(args=(helper,))):
                masked = call("kf::first", count[0], value, _splat(_ZERO)) if count else value
                return Expr("method", "add", (helper, masked))
            case "call", "cascade_sum_final", (Expr(args=(helper,)),):
                return Expr("method", "total", (helper,))
            case "call", _, () if name.endswith(("<Vec>", "<float>")) and name in _TYPES:
                return call(_TYPES[name])
            case "call", _, _ if name in _FUNCTIONS:
                return call(_FUNCTIONS[name], *args)
            case "call", _, _ if any(is_vec(a, self.vectors) for a in args) and "welford" not in name:
                raise _Unsupported
            case "binary", _, (left, right):
                return binary(
                    self.bare(left, right), name, self.bare(right, left if left.text != "kf::splat" else _ONE)
                )
        return Expr(expr.kind, name, args)

    def partial(self, count: list[Expr]) -> list[Expr]:
        return [] if count and integer(count[0]) == self.context.lanes else count

    def bare(self, operand: Expr, other: Expr) -> Expr:
        """A literal needs no broadcast beside a vector."""
        literal = operand.text == "kf::splat" and re.fullmatch(r"-?\d.*f", operand.args[0].text)
        return operand.args[0] if literal and is_vec(other, self.vectors) else operand

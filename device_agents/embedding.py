"""Put copies of the loaders that a candidate imports into its own text, so that it runs without kernelfarm."""

import ast
import functools
import re
import textwrap
from pathlib import Path

from device_agents import native, parsing
from device_agents.judge.admission import is_loader_import

_LOADERS = "_kernelfarm_loaders"
_PACKAGE = Path(native.__file__).parent


def with_loaders(source: str, isa: str | None) -> str:
    """`isa` is the processor's instruction set with which it was verified, if it ran on one."""
    tree = parsing.module(source)
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and is_loader_import(node)]
    if not imports:
        return source
    lines = source.encode().splitlines(keepends=True)
    for node in sorted(imports, key=lambda each: (each.lineno, each.col_offset), reverse=True):
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        assignments = "; ".join(f"{name.asname or name.name} = {_LOADERS}[{name.name!r}]" for name in node.names)
        before, after = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
        lines[first : last + 1] = [before + assignments.encode() + after]
    futures = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    at = futures[-1].end_lineno if futures else 0
    loaders = sorted({name.name for node in imports for name in node.names})
    return b"".join([*lines[:at], _definition(loaders, source, isa).encode(), *lines[at:]]).decode()


def without_loaders(source: str) -> str:
    """Undo `with_loaders`, so that an export can be judged and improved. Copies that differ from ours stay in."""
    found = re.search(rf"^def {_LOADERS}\(\):\n.*?\n{_LOADERS} = {_LOADERS}\(\)\n\n", source, re.DOTALL | re.MULTILINE)
    if found is None:
        return source
    rest = source[: found.start()] + source[found.end() :]
    use = re.compile(rf"\b(\w+) = {_LOADERS}\['({'|'.join(native.__all__)})'\]")
    isa = re.search(r"cpp\.verified_isa\.append\('(\w+)'\)", found[0])
    plain = use.sub(lambda m: f"from {native.__name__} import {m[2]}" + f" as {m[1]}" * (m[1] != m[2]), rest)
    ours = _definition(sorted({loader for _, loader in use.findall(rest)}), plain, isa[1] if isa else None)
    return plain if found[0] == ours and _LOADERS not in plain else source


def _definition(loaders: list[str], source: str, isa: str | None) -> str:
    homes = {loader: getattr(native, loader).__module__.rpartition(".")[2] for loader in loaders}
    modules: dict[str, str] = {}
    for home in homes.values():
        _gather(home, modules)
    parts = ['"""Builds the kernel on first use and caches it. The kernel itself follows this function."""']
    parts += ["import types", *modules.values()]
    if "cpp" in modules:
        parts += [f"cpp.verified_isa.append({isa!r})"] if isa else []
        parts += _headers(source)
    parts.append("return {" + ", ".join(f"{loader!r}: {home}.{loader}" for loader, home in homes.items()) + "}")
    body = textwrap.indent("\n".join(parts), "    ")
    return f"def {_LOADERS}():\n{body}\n\n\n{_LOADERS} = {_LOADERS}()\n\n"


def _gather(name: str, modules: dict[str, str]) -> None:
    """Add the module as a function whose locals stand in for it, after the modules that it imports."""
    if name in modules:
        return
    siblings, text = _as_a_function(name)
    for sibling in siblings:
        _gather(sibling, modules)
    modules[name] = text


@functools.cache
def _as_a_function(name: str) -> tuple[list[str], str]:
    kept, siblings = [], []
    for node in parsing.module((_PACKAGE / f"{name}.py").read_text(encoding="utf-8")).body[1:]:
        if isinstance(node, ast.ImportFrom) and node.module == native.__name__:
            siblings += [sibling.name for sibling in node.names]
        else:
            kept.append(node)
    code = ast.unparse(ast.Module(kept, [])) + "\nreturn locals()"  # unparsed, its strings survive being indented
    return siblings, f"\ndef {name}():\n{textwrap.indent(code, '    ')}\n{name} = types.SimpleNamespace(**{name}())"


def _headers(source: str) -> list[str]:
    folder, statements = _PACKAGE.parent / "include", []
    for header in sorted(folder.rglob("*.h")):
        name = header.relative_to(folder).as_posix()
        if name in source:
            parts = "".join(f"\n    {line!r}" for line in header.read_text().splitlines(keepends=True))
            statements.append(f"cpp.embedded_headers[{name!r}] = ({parts}\n)")
    return statements

"""Derives a .pxd from a module in Cython's pure-Python mode.

Without one, compiled modules reach each other's fields and methods through Python's lookups and
boxed floats. The annotations already say all that a .pxd would.
"""

import ast
from collections.abc import Iterator, Mapping

_C_TYPES = {"float": "double", "bool": "bint"}
_CONTAINERS = ("list", "dict", "set", "bytearray")


def compiled_classes(source: str) -> list[ast.ClassDef]:
    return [
        node
        for node in ast.parse(source).body
        if isinstance(node, ast.ClassDef)
        and "cython.cclass" in map(ast.unparse, node.decorator_list)
    ]


def declarations(source: str, classes: Mapping[str, set[str]]) -> str:
    """`classes` has the names of each compiled module's compiled classes."""
    own = compiled_classes(source)
    lines, known = [], {node.name for node in own}
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom) and node.module in classes:
            names = sorted(classes[node.module] & {alias.name for alias in node.names})
            lines += [f"from {node.module} cimport {name}" for name in names]
            known.update(names)
    for node in own:
        lines += [f"cdef class {node.name}:", *(f"    {line}" for line in _members(node, known))]
    return "\n".join([*lines, ""])


def _members(node: ast.ClassDef, known: set[str]) -> Iterator[str]:
    for member in node.body:
        if isinstance(member, ast.AnnAssign):
            yield f"cdef public {_c_type(member.annotation, known)} {ast.unparse(member.target)}"
        elif isinstance(member, ast.FunctionDef) and _can_be_c_function(member):
            arguments = [f"{_c_type(a.annotation, known)} {a.arg}" for a in member.args.args[1:]]
            signature = f"{member.name}({', '.join(['self', *arguments])})"
            yield f"cpdef {_c_type(member.returns, known)} {signature}"


def _can_be_c_function(method: ast.FunctionDef) -> bool:
    has_closure = any(isinstance(node, ast.GeneratorExp | ast.Lambda) for node in ast.walk(method))
    is_plain = not (method.args.kwonlyargs or method.args.defaults or method.decorator_list)
    # A .pxd has no name for Python's own int.
    has_int = any(a.annotation and ast.unparse(a.annotation) == "int" for a in method.args.args)
    return is_plain and not (has_closure or has_int or method.name.startswith("__"))


def _c_type(annotation: ast.expr | None, known: set[str]) -> str:
    name = ast.unparse(annotation).partition("[")[0] if annotation else ""
    return name if name in known or name in _CONTAINERS else _C_TYPES.get(name, "object")

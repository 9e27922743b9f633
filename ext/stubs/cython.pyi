"""What the controller uses of Cython's pure-Python mode, which ships no types for this name."""

from typing import TypeVar

_Class = TypeVar("_Class")

def cclass(cls: type[_Class]) -> type[_Class]: ...

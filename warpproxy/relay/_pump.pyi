"""Moves one direction of a flow: read, write all of it, and only then read again."""

#: The C functions of _pump.pxd, which only other Cython modules can call.
__pyx_capi__: dict[str, object]

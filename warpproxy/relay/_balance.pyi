"""Keeps fast flows on as few workers as can carry them."""

#: The C functions of _balance.pxd, which only other Cython modules can call.
__pyx_capi__: dict[str, object]

"""A flow's life: connecting, open, closing, gone."""

#: The C functions of _flow.pxd, which only other Cython modules can call.
__pyx_capi__: dict[str, object]

"""Sizes a direction's two socket buffers, within the memory that all flows share."""

#: The C functions of _buffers.pxd, which only other Cython modules can call.
__pyx_capi__: dict[str, object]

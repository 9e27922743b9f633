# Its functions are for other Cython modules alone: see _wrapping.pxd.

"""One flow of a path, and the test of whether a path's flows share a bottleneck at all."""

cimport cython
from libc.math cimport sqrt

# Standard errors by which two flows must differ. High, because many pairs are compared often.
cdef double SIGNIFICANT = 5
cdef double LEAST_REPORTS = 16


@cython.final
cdef class Flow:
    pass


def find_strangers(list flows, double tolerance_s, bint trusts_loss):
    """The flows that meet a queue or losses which the others do not, and their extra delay."""
    cdef Flow flow
    cdef list measured = [flow for flow in flows if flow.offsets >= LEAST_REPORTS]
    if len(measured) < 2:
        return [], 0.0
    cdef list strangers = _delayed(measured, tolerance_s)
    if trusts_loss and not strangers:
        strangers = _lossy(measured)
    cdef double offset_s = sum([_offset_s(flow) for flow in strangers]) / max(len(strangers), 1)
    for flow in measured:
        # Halve the evidence: a small steady difference still adds up, and an old one fades.
        flow.offsets /= 2
        flow.offset_sum_s /= 2
        flow.offset_square_sum_s2 /= 2
        flow.delivered_packets *= 0.9
        flow.lost_packets *= 0.9
    return strangers, offset_s


cdef list _delayed(list flows, double tolerance_s):
    cdef Flow flow, low = flows[0], high = flows[0]
    for flow in flows:
        if _offset_s(flow) < _offset_s(low):
            low = flow
        if _offset_s(flow) > _offset_s(high):
            high = flow
    cdef double gap_s = _offset_s(high) - _offset_s(low)
    if gap_s < tolerance_s + SIGNIFICANT * sqrt(_variance_s2(low) + _variance_s2(high)):
        return []
    return [flow for flow in flows if _offset_s(flow) > _offset_s(low) + gap_s / 2]


cdef list _lossy(list flows):
    cdef Flow flow, low = flows[0], high = flows[0]
    for flow in flows:
        if _loss_ratio(flow) < _loss_ratio(low):
            low = flow
        if _loss_ratio(flow) > _loss_ratio(high):
            high = flow
    cdef double expected = _loss_ratio(high) * low.delivered_packets
    if min(expected, high.lost_packets) < SIGNIFICANT ** 2 or low.lost_packets > expected / 10:
        return []
    return [flow for flow in flows if _loss_ratio(flow) > _loss_ratio(high) / 4]


cdef inline double _offset_s(Flow flow) noexcept:
    return flow.offset_sum_s / flow.offsets


cdef inline double _variance_s2(Flow flow) noexcept:
    """Of the mean offset."""
    return max(flow.offset_square_sum_s2 / flow.offsets - _offset_s(flow) ** 2, 0) / flow.offsets


cdef inline double _loss_ratio(Flow flow) noexcept:
    return max(flow.lost_packets, 0) / max(flow.delivered_packets, 1)

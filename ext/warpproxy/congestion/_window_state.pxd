# The part of the window that is kept on a loss or an ECN mark.
cdef inline double backed_off(double value) noexcept nogil:
    return 0.85 * value


# What the window laws share. It carries over when one takes over from the other.
cdef struct WindowState:
    double now_s
    double elapsed_s         # since the bin before
    double margin_s
    double backed_off_s      # losses of packets sent before this have been answered
    double delivery_rate
    double usual_rate        # the same, over seconds
    # The orders
    double rate
    double pulse_rate
    double pulse_until_s
    double window_bytes

# Tells a link's random losses from its congestion.
#
# What is lost while there is no queue is the link's background. While there is one, the background
# goes on, so losses are excused at up to twice its rate. On a clean link that excuses none.

cdef enum:
    # The background is measured over one to two times this many frames.
    BACKGROUND_FRAMES = 10000
    EXCUSED_BACKGROUNDS = 2
    MOST_EXCUSES = 6
    # A policer or a shallow buffer drops with no queue to show for it.
    HEAVY_LOSS_PERCENT = 8
    RECENT_FRAMES = 64


cdef struct Losses:
    double calm_frames
    double calm_losses
    double excuses
    double recent_ratio


cdef inline void note_fate(Losses *losses, bint was_lost, bint met_queue) noexcept nogil:
    losses.recent_ratio += (was_lost - losses.recent_ratio) / <double>RECENT_FRAMES
    if not met_queue:
        losses.calm_frames += 1
        losses.calm_losses += was_lost
    if losses.calm_frames >= 2 * BACKGROUND_FRAMES:
        losses.calm_frames /= 2
        losses.calm_losses /= 2
    if losses.calm_losses:
        losses.excuses += EXCUSED_BACKGROUNDS * losses.calm_losses / losses.calm_frames
        losses.excuses = min(losses.excuses, <double>MOST_EXCUSES)


cdef inline bint is_congestion(Losses *losses, bint met_queue) noexcept nogil:
    """Judges one loss."""
    if 100 * losses.recent_ratio > HEAVY_LOSS_PERCENT or (met_queue and losses.excuses < 1):
        return True
    losses.excuses -= met_queue
    return False

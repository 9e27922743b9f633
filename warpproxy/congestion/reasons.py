"""Why a bottleneck changes mode. Recordings hold these numbers, so none is used again."""

from enum import IntEnum
from typing import Self


class Reason(IntEnum):
    """Each leads to one `mode`."""

    mode: str
    text: str

    def __new__(cls, number: int, mode: str = "", text: str = "") -> Self:
        reason = int.__new__(cls, number)
        reason._value_, reason.mode, reason.text = number, mode, text
        return reason

    NEW = 1, "startup", "the capacity is not known yet"
    TROUBLED = 2, "startup", "a near path lost packets or queued them"
    FLAT = 3, "drain", "delivery stopped growing"
    SCHEDULED = 4, "drain", "it is time to measure the empty path"
    QUEUE_STAYS = 5, "drain", "the queue stays although we send less"
    EMPTIED = 6, "cruise", "the queue emptied"
    LIFTED = 7, "cruise", "the delay that stayed is within the jitter"
    REROUTED = 8, "cruise", "the delay does not follow our rate, so it is no queue of ours"
    UNDECIDED = 9, "cruise", "some queue stayed, which may be another sender's"
    RIVAL = 15, "compete", "the queue stayed through two drains, so other traffic keeps it"
    NEAR = 16, "local", "the peer is within the site"
    SPLIT = 17, "cruise", "these paths have a queue or losses that the others do not"
    LOSS_STAYS = 20, "drain", "the loss stays although we send less"
    NO_QUEUE = 21, "cruise", "the drain found no queue of ours, so there may be room"
    FALSE_START = 22, "startup", "the delay that ended startup was no queue"
    FADING = 23, "ride", "the capacity comes and goes"
    STEADY = 24, "cruise", "the capacity has been steady"
    RETURNED = 26, "cruise", "what we gave way to has gone, or was no congestion"
    OBSERVED_QUEUE = 18, "drain", "advice only: there is a queue"
    OBSERVED_CLEAR = 19, "cruise", "advice only: there is no queue"

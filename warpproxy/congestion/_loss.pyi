from warpproxy.congestion._timeline import Timeline

DEFAULT_TOLERATED_RATIO: float

class LossMeter:
    def __init__(self, timeline: Timeline, forced: int) -> None: ...

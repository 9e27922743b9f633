from warpproxy.congestion._noise import Noise
from warpproxy.congestion._timeline import Timeline

class Gauge:
    def __init__(self, timeline: Timeline, noise: Noise) -> None: ...

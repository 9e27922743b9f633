from warpproxy.congestion._timeline import Timeline

class Noise:
    def __init__(self, timeline: Timeline) -> None: ...

from warpproxy.congestion._timeline import Timeline

class Classifier:
    def __init__(self, timeline: Timeline, forced: int) -> None: ...

from warpproxy.congestion._timeline import Timeline

class Floor:
    def __init__(self, timeline: Timeline) -> None: ...

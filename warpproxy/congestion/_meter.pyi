from warpproxy.congestion._classifier import Classifier
from warpproxy.congestion._timeline import Timeline

class Meter:
    def __init__(self, timeline: Timeline, classifier: Classifier, now_s: float) -> None: ...

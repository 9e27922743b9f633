from warpproxy.congestion._classifier import Classifier
from warpproxy.congestion._timeline import Timeline

class Scales:
    def __init__(self, timeline: Timeline, classifier: Classifier) -> None: ...

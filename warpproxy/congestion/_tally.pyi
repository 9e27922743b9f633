from warpproxy.congestion._classifier import Classifier
from warpproxy.congestion._loss import LossMeter
from warpproxy.congestion._timeline import Timeline

class Tally:
    def __init__(self, timeline: Timeline, classifier: Classifier, loss: LossMeter) -> None: ...

from netns.conftest import _deployed, network, shared

__all__ = ["_deployed", "network", "shared"]

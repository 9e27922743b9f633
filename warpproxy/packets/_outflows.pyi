from typing import Self, final

from warpproxy.packets._channel import Channel

@final
class Outflows:
    def __new__(cls, channel: Channel) -> Self: ...

from typing import Self, final

from warpproxy.packets._repair import Repair
from warpproxy.packets._stage import Output

@final
class Inflows:
    def __new__(cls, output: Output, repair: Repair) -> Self: ...

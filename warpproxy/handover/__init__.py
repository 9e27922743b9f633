"""Passes listeners and live flows from a running proxy to the one that replaces it.

    old                                   new
    hello, sockets  ------------------->  starts every component, on the same listeners
                    <-------------------  ready
    stops accepting, finishes its dials
    flows           ------------------->
                    <-------------------  received; only then does it touch them
    ...
    done            ------------------->
    exits

Whatever was not acknowledged stays with the old process, which goes on serving.
"""

from warpproxy.handover.channel import HandoverError
from warpproxy.handover.predecessor import Predecessor
from warpproxy.handover.successor import Successor, listen_for_successors

__all__ = ["HandoverError", "Predecessor", "Successor", "listen_for_successors"]

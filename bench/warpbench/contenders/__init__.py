"""The ways to send that the bench compares. Client and server always run a stock algorithm."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Contender:
    name: str
    label: str
    client_algorithm: str = "cubic"
    proxy_congestion: str | None = None
    #: Another project's, from Debian's package of the contender's name.
    program: str | None = None


CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender("cubic", "direct CUBIC"),
        Contender("bbr", "direct BBR", client_algorithm="bbr"),
        Contender("proxy-cubic", "proxy, CUBIC", proxy_congestion="cubic"),
        Contender("proxy-bbr", "proxy, BBR", proxy_congestion="bbr"),
        Contender("auto", "proxy, auto", proxy_congestion="auto"),
        Contender("warp", "proxy, warp", proxy_congestion="warp"),
        Contender("forward", "forward, warp", proxy_congestion="warp"),
        Contender("kcptun", "kcptun", program="kcptun-client"),
        Contender("haproxy", "HAProxy", program="haproxy"),
        Contender("nginx", "nginx", program="nginx"),
    )
}
DEFAULT_CONTENDERS = ("cubic", "bbr", "proxy-cubic", "proxy-bbr", "warp")
# Targets are set for this one. The others are its baselines.
JUDGED = "warp"
OURS = (JUDGED, "auto")
DIRECT = ("cubic", "bbr")
#: The contender for each value of the proxy's --congestion.
BY_CONGESTION = {"warp": JUDGED, "auto": "auto", "bbr": "proxy-bbr", "cubic": "proxy-cubic"}

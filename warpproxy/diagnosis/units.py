"""Quantities as people read them."""


def duration(value_us: float) -> str:
    if value_us < 999.5:
        return f"{value_us:.0f} us"
    if value_us < 999_500:
        return f"{_short(value_us / 1e3)} ms"
    return f"{_short(value_us / 1e6)} s"


def rate(value_bps: float) -> str:
    for scale, unit in ((1e9, "Gbit/s"), (1e6, "Mbit/s"), (1e3, "kbit/s")):
        if value_bps >= scale * 0.9995:
            return f"{_short(value_bps / scale)} {unit}"
    return f"{value_bps:.0f} bit/s"


def percent(ratio: float) -> str:
    return f"{_short(ratio * 100)}%"


def size(value_bytes: float) -> str:
    for scale, unit in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "KB")):
        if value_bytes >= scale * 0.9995:
            return f"{_short(value_bytes / scale)} {unit}"
    return f"{value_bytes:.0f} B"


def factor(ratio: float) -> str:
    if ratio < 0.0995:
        return f"{ratio:.2g}x"
    return f"{ratio:.2f}x" if ratio < 1.995 else f"{_short(ratio)}x"


def _short(value: float) -> str:
    return f"{value:.1f}" if 0 < value < 9.95 else f"{value:.0f}"

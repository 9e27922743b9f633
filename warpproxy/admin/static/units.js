// Quantities as people read them.

const short = (value) => value.toFixed(value > 0 && value < 9.95 ? 1 : 0);

export function duration(us) {
  if (us < 999.5) return `${us.toFixed(0)} µs`;
  return us < 999500 ? `${short(us / 1e3)} ms` : `${short(us / 1e6)} s`;
}

export function rate(bps) {
  for (const [scale, unit] of [[1e9, "Gbit/s"], [1e6, "Mbit/s"], [1e3, "kbit/s"]]) {
    if (bps >= scale * 0.9995) return `${short(bps / scale)} ${unit}`;
  }
  return `${bps.toFixed(0)} bit/s`;
}

export const percent = (ratio) => `${short(ratio * 100)}%`;

export const count = (number, noun) =>
  `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export function uptime(seconds) {
  for (const [scale, unit] of [[86400, "d"], [3600, "h"], [60, "min"]]) {
    if (seconds >= 2 * scale) return `${Math.floor(seconds / scale)} ${unit}`;
  }
  return `${Math.floor(seconds)} s`;
}

export function size(bytes) {
  for (const [scale, unit] of [[1e12, "TB"], [1e9, "GB"], [1e6, "MB"], [1e3, "KB"]]) {
    if (bytes >= scale * 0.9995) return `${short(bytes / scale)} ${unit}`;
  }
  return `${bytes} B`;
}

export function factor(ratio) {
  if (ratio < 0.0995) return `${ratio.toPrecision(2)}×`;
  return `${ratio < 1.995 ? ratio.toFixed(2) : short(ratio)}×`;
}

// The first screen: is it helping, is the uplink full, who is in trouble. And the tables behind it.

import { DIAGNOSES, linkTo } from "./cards.js";
import { byId, fillTable, holdHeight, setText, setTone } from "./dom.js";
import { count, duration, factor, percent, rate, size, uptime } from "./units.js";

const BREAKDOWNS = {
  by_direction: "Direction",
  by_size: "Transfer size",
  by_network: "Network",
  by_peer: "Peer",
  by_day: "Day (UTC)",
};
const GAIN_HEADINGS = ["Verdict", "Gain", "95% interval", "Proxied", "Direct", "Samples", "Added delay", "To connect"];
const BOTTLENECK_HEADINGS = ["Bottleneck", "Full", "Rate", "Capacity", "Queue", "Loss", "Paths", "Flows", "State"];
const ROWS_EACH = 10;

function showTile(id, value, detail, tone) {
  setText(byId(id).querySelector("b"), value);
  setText(byId(id).querySelector("span"), detail);
  setTone(byId(id), tone);
}

const interval = ({ low, high }) => `${factor(low)} to ${factor(high)}`;

function change(added) {
  if (!added) return "–";
  if (added.low_us <= 0 && added.high_us >= 0) return "none";
  return `${added.us > 0 ? "+" : "−"}${duration(Math.abs(added.us))}`;
}

function gainRow(row) {
  const speeds = row.ratio === null
    ? ["–", "–", "–", "–"]
    : [factor(row.ratio), interval(row), rate(row.proxied_bps), rate(row.direct_bps)];
  const verdict = row.verdict.replaceAll("_", " ") + (row.shared_bottleneck ? "*" : "");
  const samples = `${row.proxied_samples} + ${row.direct_samples}`;
  const delays = [change(row.added_delay), change(row.added_connect_time)];
  return { cells: [row.name, verdict, ...speeds, samples, ...delays], tone: row.verdict };
}

function gainInWords(gain) {
  if (gain.ratio === null) {
    return gain.measuring ? ["Too few samples", gain.summary.replace("Too few samples: ", "")] : ["Not measured", gain.notes.join(" ")];
  }
  const ratio = factor(gain.ratio);
  const value = { faster: `Yes, ${ratio} as fast`, slower: `No, slower: ${ratio}`, no_gain: "No gain" }[gain.verdict];
  const words = [`${rate(gain.proxied_bps)} against ${rate(gain.direct_bps)} direct (95% interval ${interval(gain)}).`];
  if (gain.added_delay) words.push(`Added delay: ${change(gain.added_delay)}.`);
  if (gain.shared_bottleneck) words.push("The groups share a link, so this compares periods.");
  if (!gain.measuring) words.push("From history: nothing is being measured now.");
  return [value, words.join(" ")];
}

export function showGain(gain) {
  const [value, detail] = gainInWords(gain);
  showTile("gain", value, detail.replaceAll("`", ""), gain.verdict);
  holdHeight(byId("answers"));

  const rows = Object.entries(BREAKDOWNS).flatMap(([key, title]) => {
    const measured = gain[key].filter((row) => row.proxied_samples + row.direct_samples);
    const shown = key === "by_day" ? measured.slice(-ROWS_EACH) : measured.slice(0, ROWS_EACH);
    return shown.length ? [{ cells: [title, ...GAIN_HEADINGS], isHeading: true }, ...shown.map(gainRow)] : [];
  });
  const bypassed = gain.bypassed.map((each) => `${each.network} is bypassed for ${uptime(each.retry_in_s)} more.`);
  const basis = `Holdout ${gain.holdout_percent}%, last ${gain.days} days. Samples are connections: proxied + direct.`;
  byId("gain-details").hidden = !rows.length;
  fillTable(byId("gain-details").querySelector("table"), rows);
  setText(byId("gain-details").querySelector("p"), [basis, ...gain.notes, ...bypassed].join(" ").replaceAll("`", ""));
}

export function showGainFailure(cause) {
  showTile("gain", "Not known", `The proxy ${cause} when asked for the gain.`);
  byId("gain-details").hidden = true;
}

export function showCoverage(coverage) {
  byId("coverage").hidden = !coverage;
  if (!coverage) return;
  if (coverage.problem) {
    showTile("coverage", "Nothing", `All connections go direct: ${coverage.problem}.`, "loss");
    return;
  }
  const [connections, bytes] = [coverage.connections, coverage.bytes].map(({ carried, direct }) => {
    const total = Object.values(direct).reduce((sum, number) => sum + number, carried);
    const reasons = Object.entries(direct).filter(([, number]) => number).sort((a, b) => b[1] - a[1]);
    const named = reasons.slice(0, 3).map(([name, number]) => `${name.replaceAll("_", " ")} ${percent(number / total)}`);
    return { share: total ? percent(carried / total) : "–", named, isMostlyDirect: 2 * carried < total };
  });
  const direct = connections.named.length ? ` Direct: ${connections.named.join(", ")}.` : "";
  const tone = connections.isMostlyDirect || bytes.isMostlyDirect ? "loss" : undefined;
  showTile("coverage", connections.share, `of connections, and ${bytes.share} of bytes.${direct}`, tone);
}

export function showBottlenecks({ bottlenecks, total }) {
  const rows = bottlenecks.map((each) => ({
    cells: [
      `${each.id}`,
      each.is_full ? "full" : "no",
      rate(each.delivery_rate_bps),
      each.is_full && !each.has_rivals ? rate(each.capacity_bps) : "–",
      duration(each.queue_us) + (each.has_rivals ? ", other traffic's" : ""),
      percent(each.loss_ratio),
      `${each.paths}`,
      `${each.flows}`,
      each.reason ? `${each.state}: ${each.reason}` : each.state,
    ],
  }));
  byId("bottlenecks").hidden = !total;
  setText(byId("bottlenecks").querySelector("summary"), count(total, "bottleneck"));
  fillTable(byId("bottlenecks").querySelector("table"), [{ cells: BOTTLENECK_HEADINGS, isHeading: true }, ...rows]);
}

function showUplink({ state, summary, bottleneck }) {
  const tone = { full: bottleneck?.has_rivals ? "congestion" : "capped", not_full: "healthy" }[state];
  showTile("uplink", { full: "Yes", not_full: "No", idle: "Idle" }[state] ?? "Not known", summary, tone);
}

function showTrouble({ scope, summary, worst }) {
  const link = byId("trouble").querySelector("a");
  if (scope === "peer") link.href = linkTo(worst.peer);
  else link.removeAttribute("href");
  const value = { peer: worst?.peer, uplink: "The shared uplink" }[scope] ?? "None";
  showTile("trouble", value, worst ? `${DIAGNOSES[worst.diagnosis]}. ${summary}` : summary, worst?.diagnosis);
}

export function showStatus(status) {
  const { paths } = status;
  setText(byId("about"), `${status.version} · up ${uptime(status.uptime_s)}`);
  if (status.passive) {
    for (const id of ["uplink", "trouble"]) showTile(id, "See below", "The proxy only watches, and lists each peer's uploads and downloads.");
  } else {
    showUplink(status.uplink);
    showTrouble(status.trouble);
  }
  showTile("throughput", rate(status.delivery_rate_bps), count(status.flows, "open flow"));

  const inUse = Object.values(paths).reduce((sum, number) => sum + number) - paths.idle;
  const troubled = inUse - paths.healthy - paths.full - paths.unknown - paths.capped;
  showTile("in-use", inUse.toLocaleString("en"), `${troubled} impaired, ${paths.idle} idle`);

  let role = status.algorithm === "warp" ? "eBPF" : "Stock algorithm";
  if (status.fallback_reason) role = "Fallback: eBPF is not in use";
  if (status.observe_only) role = "Observing only";
  showTile("control", status.algorithm, role);
  holdHeight(byId("answers"));
  holdHeight(byId("summary"));
}

// What the history holds on the chosen peer.
export function showPast(past) {
  const words = [];
  const [peer] = past?.peers ?? [];
  if (peer) {
    words.push(
      `In the last ${past.days} days it got ${size(peer.delivered_bytes)}, ` +
      `at a mean RTT of ${duration(peer.rtt_us)} with ${percent(peer.loss_ratio)} loss.`,
    );
  }
  if (past?.gain?.bytes) words.push(past.gain.summary);
  byId("past").hidden = !words.length;
  setText(byId("past"), words.join(" "));
}

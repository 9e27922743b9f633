// Polls the API and keeps the page in step. Text from the API only ever becomes textContent.

import { Chart } from "./chart.js";
import { showPackets } from "./packets.js";
import { count, duration, percent, rate, uptime } from "./units.js";

const PAGE_SIZE = 10;
const REFRESH_MS = 1000;
const TIMEOUT_MS = 5000;
const SPANS_S = [15, 30, 60];
const DIAGNOSES = {
  idle: "Idle",
  healthy: "Healthy",
  full: "Full",
  capped: "Capped",
  loss: "Loss",
  jitter: "Jitter",
  congestion: "Congestion",
  both: "Congestion and jitter",
  slow_receiver: "Slow receiver",
};

const byId = (id) => document.getElementById(id);
const cards = new Map();
const view = { offset: 0, peer: "", paused: false, lastStatus: null, generation: 0, timer: 0 };

async function api(route) {
  // The page's own URL may hold credentials, which fetch() refuses.
  const url = new URL(`api/v1/${route}`, location.origin + location.pathname);
  const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  const answer = await response.json();
  if (!response.ok) throw Object.assign(new Error(answer.error), { status: response.status });
  return answer;
}

async function loadPaths() {
  const query = new URLSearchParams({ limit: PAGE_SIZE, offset: view.offset });
  if (view.peer) query.set("peer", view.peer);
  const page = await api(`paths?${query}`).catch((error) => {
    if (error.status !== 400) throw error;
    return { paths: [], total: 0, next_offset: null };
  });
  if (!page.paths.length && view.offset) {
    view.offset = 0;
    return loadPaths();
  }
  await Promise.all(page.paths.map(async (path) => (path.samples = await loadHistory(path))));
  return page;
}

async function loadHistory(path) {
  if (path.diagnosis === "idle") return [];
  try {
    return (await api(`paths/${path.id}/history`)).samples;
  } catch (error) {
    if (error.status === 404) return [];
    throw error;
  }
}

// Leaves unchanged text alone, so that it can be selected and copied.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function showNotice(text) {
  byId("notice").hidden = !text;
  setText(byId("notice"), text);
}

function showTile(id, value, detail) {
  setText(byId(id).querySelector("b"), value);
  setText(byId(id).querySelector("span"), detail);
}

function throughput(status, before) {
  if (!before || status.uptime_s <= before.uptime_s) return "–";
  const bytes = (totals) => totals.bytes_to_server + totals.bytes_to_client;
  return rate((8 * Math.max(bytes(status) - bytes(before), 0)) / (status.uptime_s - before.uptime_s));
}

function showStatus(status) {
  const { straggler, paths } = status;
  setText(byId("about"), `${status.version} · up ${uptime(status.uptime_s)}`);
  if (straggler) {
    byId("straggler").dataset.tone = straggler.diagnosis;
    showTile("straggler", straggler.peer, DIAGNOSES[straggler.diagnosis]);
  } else {
    delete byId("straggler").dataset.tone;
    showTile("straggler", "None", "No peer is much worse than the rest");
  }
  showTile("throughput", throughput(status, view.lastStatus), count(status.flows, "open flow"));
  view.lastStatus = status;

  const inUse = Object.values(paths).reduce((sum, number) => sum + number) - paths.idle;
  const troubled = inUse - paths.healthy - paths.full;
  showTile("in-use", inUse.toLocaleString("en"), `${troubled} impaired, ${paths.idle} idle`);

  let role = status.algorithm === "warp" ? "eBPF, acting on the verdicts" : "Stock algorithm";
  if (status.fallback_reason) role = "Fallback: eBPF is not in use";
  if (status.observe_only) role = "Observing only";
  showTile("control", status.algorithm, role);

  const notices = [];
  if (!status.ready) notices.push(`Not ready: ${status.not_ready_reason}.`);
  if (status.fallback_reason) notices.push(`Fell back to ${status.algorithm}: ${status.fallback_reason}.`);
  if (status.timestamps_problem) notices.push(`TCP timestamps stay on: ${status.timestamps_problem}.`);
  showNotice(notices.join(" "));
}

function cardFor(path) {
  if (!cards.has(path.id)) {
    const element = byId("path").content.firstElementChild.cloneNode(true);
    cards.set(path.id, { element, chart: new Chart(element.querySelector(".chart")) });
  }
  return cards.get(path.id);
}

function limiter({ limited_by: limitedBy, diagnosis }) {
  // The API's "congestion" is congestion control, which also limits a full link that has no queue.
  if (limitedBy === "congestion" && !["congestion", "both"].includes(diagnosis)) return "link capacity";
  return limitedBy === "operator" ? "operator cap" : limitedBy;
}

function fillCard(element, path) {
  const set = (selector, text) => setText(element.querySelector(selector), text);
  element.dataset.tone = path.diagnosis;
  element.querySelector(".straggler").hidden = !path.straggler;
  set(".peer", path.peer);
  set(".diagnosis", DIAGNOSES[path.diagnosis]);
  set(".meta", `${path.local ? "this host · " : ""}${count(path.flows, "flow")} · path ${path.id}`);
  set(".finding", path.finding);
  set(".action", path.action);
  set('[data-fact="rate"]', rate(path.delivery_rate_bps));
  set('[data-fact="limit"]', limiter(path));
  set('[data-fact="loss"]', percent(path.loss_ratio));
  const parts = { base: path.base_rtt_us, queue: path.queue_us, jitter: path.jitter_us };
  const totalUs = parts.base + parts.queue + parts.jitter || 1;
  for (const [part, us] of Object.entries(parts)) {
    set(`[data-fact="${part}"]`, duration(us));
    element.querySelector(`.split [data-part="${part}"]`).style.flexGrow = (100 * us) / totalUs;
  }
}

function showPaths({ paths, total, next_offset: nextOffset }) {
  for (const [id, card] of cards) {
    if (paths.some((path) => path.id === id)) continue;
    card.element.remove();
    cards.delete(id);
  }
  const list = byId("paths");
  const oldestS = Math.max(0, ...paths.map((path) => path.samples[0]?.age_s ?? 0));
  const spanS = SPANS_S.find((span) => span >= oldestS) ?? SPANS_S.at(-1);
  paths.forEach((path, index) => {
    const { element, chart } = cardFor(path);
    if (list.children[index] !== element) list.insertBefore(element, list.children[index] ?? null);
    fillCard(element, path);
    chart.draw(path.samples, spanS);
  });

  byId("empty").hidden = total > 0;
  setText(
    byId("empty"),
    view.peer
      ? `No path leads to ${view.peer}. Give a peer's whole IP address.`
      : "No paths yet. One appears for each peer that the proxy sends data to.",
  );
  byId("pager").hidden = total <= PAGE_SIZE;
  setText(byId("page"), `${view.offset + 1} to ${view.offset + paths.length} of ${total}`);
  byId("previous").disabled = view.offset === 0;
  byId("next").disabled = nextOffset === null;
}

async function refresh() {
  clearTimeout(view.timer);
  const generation = ++view.generation;
  const [outcome] = await Promise.allSettled([Promise.all([api("status"), loadPaths()])]);
  if (generation !== view.generation) return;
  if (!view.paused && !document.hidden) view.timer = setTimeout(refresh, REFRESH_MS);
  document.body.classList.toggle("stale", !outcome.value);
  if (outcome.value) {
    showStatus(outcome.value[0]);
    showPaths(outcome.value[1]);
    if (outcome.value[0].views.includes("packets")) {
      api("packets").then(({ reports }) => showPackets(reports), () => showPackets([]));
    }
  } else {
    const cause = outcome.reason.status ? `refuses: ${outcome.reason.message}` : "does not answer";
    showNotice(`The proxy ${cause}. These figures are old; trying again.`);
  }
}

function setUpTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const root = document.documentElement;
  const other = () => ((root.dataset.theme ?? (system.matches ? "dark" : "light")) === "dark" ? "Light" : "Dark");
  const label = () => setText(byId("theme"), other());
  byId("theme").addEventListener("click", () => {
    root.dataset.theme = other().toLowerCase();
    label();
    localStorage.setItem("theme", root.dataset.theme);
  });
  system.addEventListener("change", label);
  try {
    const saved = localStorage.getItem("theme");
    if (saved) root.dataset.theme = saved;
  } catch {
    // Storage is off in this browser, so the system's theme applies.
  }
  label();
}

function changeView(changes) {
  Object.assign(view, changes);
  refresh();
}

setUpTheme();
byId("pause").addEventListener("click", () => {
  changeView({ paused: !view.paused });
  setText(byId("pause"), view.paused ? "Resume" : "Pause");
});
byId("peer").addEventListener("input", ({ target }) => changeView({ peer: target.value.trim(), offset: 0 }));
byId("previous").addEventListener("click", () => changeView({ offset: Math.max(view.offset - PAGE_SIZE, 0) }));
byId("next").addEventListener("click", () => changeView({ offset: view.offset + PAGE_SIZE }));
document.addEventListener("visibilitychange", () => document.hidden || view.paused || refresh());
addEventListener("resize", () => cards.forEach(({ chart }) => chart.draw()));
refresh();

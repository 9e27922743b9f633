// Polls the API, and shows what was last read. The choice of peers lives in the URL's fragment.

import { showBottlenecks, showGain, showPast, showStatus } from "./answers.js";
import { PAGE_SIZE, api, apiOr, loadPaths } from "./api.js";
import { showCards } from "./cards.js";
import { byId, releaseHeights, setText } from "./dom.js";
import { showPackets } from "./packets.js";
import { setUpTheme } from "./theme.js";

const REFRESH_MS = 1000;
const HISTORY_REFRESH_MS = 3000;

// What was last read. While the page is paused none of it changes.
const held = { status: null, page: null, reports: [], past: null, failure: null };
const view = { isPaused: false, shownIds: [] };

function choice() {
  const fragment = new URLSearchParams(location.hash.slice(1));
  return {
    peer: fragment.get("peer") ?? "",
    search: (fragment.get("search") ?? "").toLowerCase(),
    page: Math.max(Number.parseInt(fragment.get("page"), 10) - 1 || 0, 0),
  };
}

function choose({ peer, search, page }, { isNewPlace = true } = {}) {
  const given = Object.entries({ peer, search, page: page && page + 1 }).filter(([, value]) => value);
  history[isNewPlace ? "pushState" : "replaceState"](null, "", `#${new URLSearchParams(given)}`);
  followChoice();
}

// Loads again and again, and drops an answer that a pause or a new choice has overtaken.
function poller(load, show, intervalMs) {
  let generation = 0;
  let timer = 0;
  return async function restart() {
    clearTimeout(timer);
    const mine = ++generation;
    if (view.isPaused) return;
    const [outcome] = await Promise.allSettled([load()]);
    if (mine !== generation) return;
    if (!document.hidden) timer = setTimeout(restart, intervalMs);
    show(outcome);
  };
}

async function loadPresent() {
  const [status, bottlenecks, page] = await Promise.all([
    api("status"),
    api("bottlenecks", { limit: PAGE_SIZE }),
    loadPaths(choice(), view.shownIds),
  ]);
  const reports = status.views.includes("packets") ? (await api("packets")).reports : [];
  return { status, bottlenecks, page, reports };
}

const pollPaths = poller(
  loadPresent,
  ({ value, reason }) => {
    held.failure = reason;
    if (value) {
      const { status, bottlenecks, page, reports } = value;
      if (!page.paths.length && choice().page) return choose({ ...choice(), page: 0 }, { isNewPlace: false });
      Object.assign(held, { status, page, reports });
      view.shownIds = page.paths.map((path) => path.id);
      showStatus(status);
      showBottlenecks(bottlenecks);
    }
    show();
  },
  REFRESH_MS,
);

async function loadPast(peer) {
  const [summary, gain] = await Promise.all(["peers", "gain"].map((route) => apiOr(null, route, { peer })));
  return { ...summary, gain, peer };
}

// Apart from the rest, since these answers wait for a disk.
const pollHistory = poller(
  () => Promise.all([api("gain"), choice().peer ? loadPast(choice().peer) : null]),
  ({ value }) => {
    if (!value) return;
    showGain(value[0]);
    held.past = value[1];
    show();
  },
  HISTORY_REFRESH_MS,
);

function notices() {
  const { status, failure } = held;
  if (failure) {
    const cause = failure.status ? `refuses: ${failure.message}` : "does not answer";
    const next = view.isPaused ? "the page is paused, and Resume tries again" : "trying again";
    return [`The proxy ${cause}. These figures are old; ${next}.`];
  }
  if (!status) return [];
  return [
    !status.ready && `Not ready: ${status.not_ready_reason}.`,
    status.fallback_reason && `Fell back to ${status.algorithm}: ${status.fallback_reason}.`,
    status.timestamps_problem && `TCP timestamps: ${status.timestamps_problem}.`,
  ].filter(Boolean);
}

function whyEmpty(wanted) {
  if (!wanted) return "No paths yet. One appears for each peer that the proxy sends data to.";
  return view.isPaused ? `None of the paused paths matches ${wanted}. Resume to search them all.` : `No path matches ${wanted}.`;
}

function show() {
  const words = notices().join(" ");
  byId("notice").hidden = !words;
  setText(byId("notice"), words);
  document.body.classList.toggle("stale", Boolean(held.failure));
  setText(byId("pause"), view.isPaused ? "Resume" : "Pause");

  const { peer, search, page } = choice();
  document.body.classList.toggle("chosen", Boolean(peer));
  byId("all").hidden = !peer;
  showPast(held.past?.peer === peer ? held.past : null);
  if (!held.page) return;

  const { total, next_offset: nextOffset, isSorted } = held.page;
  const isChosen = (each) => (peer ? each.peer === peer : each.peer.includes(search));
  const paths = held.page.paths.filter(isChosen);
  showCards(paths);
  showPackets(held.reports.filter(isChosen));
  byId("empty").hidden = paths.length > 0;
  setText(byId("empty"), whyEmpty(peer || search));
  byId("sort").disabled = isSorted || view.isPaused;
  byId("pager").hidden = total <= PAGE_SIZE;
  setText(byId("page"), `Page ${page + 1} of ${Math.ceil(total / PAGE_SIZE)}`);
  byId("previous").disabled = view.isPaused || page === 0;
  byId("next").disabled = view.isPaused || nextOffset === null;
}

function poll() {
  pollPaths();
  pollHistory();
}

function sortAndPoll() {
  view.shownIds = [];
  poll();
}

function followChoice() {
  const { peer, search } = choice();
  const box = byId("peer");
  if (box.value.trim().toLowerCase() !== (peer || search)) box.value = peer || search;
  sortAndPoll();
  if (view.isPaused || held.failure) show();
}

setUpTheme(byId("theme"));
byId("pause").addEventListener("click", () => {
  view.isPaused = !view.isPaused;
  poll();
  show();
});
byId("peer").addEventListener("input", ({ target }) => choose({ search: target.value.trim() }, { isNewPlace: false }));
byId("all").addEventListener("click", () => choose({}));
byId("sort").addEventListener("click", sortAndPoll);
byId("previous").addEventListener("click", () => choose({ ...choice(), page: choice().page - 1 }));
byId("next").addEventListener("click", () => choose({ ...choice(), page: choice().page + 1 }));
addEventListener("hashchange", followChoice);
document.addEventListener("visibilitychange", () => document.hidden || poll());
// Not on every resize: a phone sends one whenever its address bar slides.
let laidOutWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth === laidOutWidth) return;
  laidOutWidth = innerWidth;
  releaseHeights();
  show();
});
followChoice();

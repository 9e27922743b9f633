// Light or dark: the system's, until the reader chooses.

import { setText } from "./dom.js";

export function setUpTheme(button) {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const root = document.documentElement;
  const other = () => ((root.dataset.theme ?? (system.matches ? "dark" : "light")) === "dark" ? "Light" : "Dark");
  const label = () => setText(button, other());
  button.addEventListener("click", () => {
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

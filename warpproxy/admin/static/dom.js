// Text from the API only ever becomes textContent.

export const byId = (id) => document.getElementById(id);

// Leaves unchanged text alone, so that it can be selected and copied.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function setTone(element, tone) {
  if (tone) element.dataset.tone = tone;
  else delete element.dataset.tone;
}

// Text that changes each second may grow a box and never shrinks it, or all below it would jump.
export function holdHeight(element) {
  element.style.minHeight = `${element.getBoundingClientRect().height}px`;
}

export function releaseHeights() {
  for (const element of document.querySelectorAll(".steady")) element.style.minHeight = "";
}

// Each row is { cells, tone, isHeading }. Rows and cells are reused.
export function fillTable(table, rows) {
  while (table.rows.length > rows.length) table.deleteRow(-1);
  rows.forEach(({ cells, tone, isHeading }, index) => {
    const row = table.rows[index] ?? table.insertRow();
    const tag = isHeading ? "th" : "td";
    if (row.cells[0]?.localName !== tag) row.replaceChildren(...cells.map(() => document.createElement(tag)));
    cells.forEach((text, column) => setText(row.cells[column], text));
    setTone(row, tone);
  });
}

// The tables, the choice of a cell or load, the theme, and what each control does.

function setTheme(dark) {
  root.className = dark ? "dark" : "light";
  redraw();
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const numeric = heading.classList.contains("n");
  const before = heading.getAttribute("aria-sort");
  const descending = before ? before === "ascending" : numeric;
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const collator = new Intl.Collator("en", { numeric: true });
  const keyOf = (row) => (numeric ? row.cells[heading.cellIndex].dataset.v : row.cells[heading.cellIndex].textContent);
  const rows = [...body.rows].sort((first, second) => {
    const [a, b] = [keyOf(first), keyOf(second)];
    if (!a || !b) return !a - !b; // unknown is last in both directions
    return (numeric ? a - b : collator.compare(a, b)) * (descending ? -1 : 1);
  });
  body.append(...rows);
  showRows(heading.closest(".table"));
}

const cellsOf = (element) => element.dataset.cells?.split(" ");
const isChosen = (element) => !picker.value || (cellsOf(element)?.includes(picker.value) ?? true);

// A number must match a whole entry or word, or 8 would find every row with an 8 in some figure.
function matches(row, words) {
  const labels = (cellsOf(row) ?? []).map((cell) => picker.options[+cell + 1].text);
  const text = [...labels, ...[...row.cells].map((cell) => cell.textContent)].join(" ").toLowerCase();
  const whole = text.split(/\s+/);
  return words.every((word) => (/^(bs=)?\d+$/.test(word) ? whole.includes(word) : text.includes(word)));
}

function showRows(panel) {
  const typed = panel.querySelector(".filter")?.value.trim() ?? "";
  const words = typed.toLowerCase().split(/\s+/);
  const rows = [...panel.querySelector("tbody").rows];
  for (const row of rows) row.hidden = !isChosen(row) || (typed !== "" && !matches(row, words));
  const message = panel.querySelector(".empty");
  const cell = picker.value && cellsOf(rows[0]) ? ` for ${chosenLabel()}` : "";
  message.hidden = rows.some((row) => !row.hidden);
  message.textContent = message.hidden ? "" : `No rows${cell}${typed && ` match “${typed}”`}.`;
  // A table's kernel names are one stop of the Tab key, and the arrow keys move among them.
  for (const name of panel.querySelectorAll(".kernel")) name.tabIndex = -1;
  panel.querySelector("tr:not([hidden]) .kernel")?.setAttribute("tabindex", 0);
}

function stepAmongKernels(name, event) {
  const names = [...name.closest("tbody").querySelectorAll("tr:not([hidden]) .kernel")];
  const next = names[names.indexOf(name) + { ArrowUp: -1, ArrowDown: 1 }[event.key]];
  if (!next) return;
  event.preventDefault();
  [name.tabIndex, next.tabIndex] = [-1, 0];
  next.focus();
}

// The address keeps a choice, so that it survives a reload and can be sent to someone.
const remembered = (key) => new URLSearchParams(location.search).get(key);

function remember(key, value) {
  const address = new URL(location);
  if (value) address.searchParams.set(key, value);
  else address.searchParams.delete(key);
  try {
    history.replaceState(null, "", address);
  } catch {
    // A page embedded in another, as in a notebook, may not change its address.
  }
}

function showOption(list) {
  const offered = [...list.options].filter((option) => !(option.hidden = option.disabled = !isChosen(option)));
  list.value = (offered.find((option) => option.value === list.value) ?? offered[0])?.value;
  list.hidden = offered.length < 2;
  const figures = list.nextElementSibling.querySelectorAll("[data-option]");
  for (const figure of figures) figure.hidden = figure.dataset.option !== list.value;
  redraw([...figures].map((figure) => figure.querySelector(".plot")));
}

function showCell() {
  for (const part of document.querySelectorAll("figure, .table")) part.hidden = !isChosen(part);
  for (const part of document.querySelectorAll(".glance, .cards")) {
    part.hidden = picker.value ? !isChosen(part) : !("featured" in part.dataset);
  }
  document.querySelectorAll(".options").forEach(showOption);
  document.querySelectorAll(".table").forEach(showRows);
  for (const message of document.querySelectorAll("section > .empty")) {
    message.hidden = Boolean(message.parentElement.querySelector(".panel:not([hidden])"));
    message.textContent = message.hidden ? "" : `Nothing for ${chosenLabel()}.`;
  }
  showChosenCell();
}

function on(selector, type, handle, options) {
  for (const element of document.querySelectorAll(selector)) {
    element.addEventListener(type, (event) => handle(element, event), options);
  }
}

const plotOf = (button) => button.closest("figure").querySelector(".plot");
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", () => printing || setTheme(prefersDark.matches));
addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(false));
matchMedia("print").addEventListener("change", (media) => media.matches === printing || setPrinting(media.matches));
on("#theme", "click", () => setTheme(root.className !== "dark"));
on("th", "click", sortBy);
on(".kernel", "click", (name) => name.setAttribute("aria-expanded", name.getAttribute("aria-expanded") !== "true"));
on(".kernel", "keydown", stepAmongKernels);
on(".filter", "input", (input) => showRows(input.closest(".table")));
on("#cell", "change", () => (remember("cell", picker.value && chosenLabel()), showCell()));
on(".options", "change", (list) => (remember(list.closest("section").id, list.value), showOption(list)));
on(".save", "click", (button) => save(plotOf(button)));
on("[data-key]", "click", (button) => move(plotOf(button), button.dataset.key));
on(".timeline", "keydown", (plot, event) => {
  if (!event.altKey && !event.ctrlKey && !event.metaKey && move(plot, event.key)) event.preventDefault();
});
// plotly would take a swipe for a drag, and keep the page from scrolling. A tap still reaches it, as a mouse event.
on(".plot", "touchstart", (_, event) => event.stopPropagation(), { capture: true, passive: true });

picker.value = [...picker.options].find((option) => option.value && option.text === remembered("cell"))?.value ?? "";
for (const list of document.querySelectorAll(".options")) list.value = remembered(list.closest("section").id);
setTheme(prefersDark.matches);
showCell();

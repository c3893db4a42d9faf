"use strict";

const root = document.documentElement;
const plots = [...document.querySelectorAll(".plot")];
const drawn = new Set();

function themed(layout) {
  const colour = (name) => getComputedStyle(root).getPropertyValue(`--${name}`).trim();
  const axis = {
    automargin: true,
    gridcolor: colour("line"),
    zeroline: false,
    spikecolor: colour("muted"),
    title: { font: { size: 12 }, standoff: 8 },
  };
  const theme = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: colour("muted") },
    paper_bgcolor: colour("panel"),
    plot_bgcolor: colour("panel"),
    hoverlabel: { bgcolor: colour("wash"), bordercolor: colour("line"), font: { color: colour("ink") } },
    modebar: { bgcolor: colour("panel"), color: colour("muted"), activecolor: colour("ink") },
    margin: { l: 8, r: 16, t: 6, b: 40 },
    showlegend: false,
    xaxis: axis,
    yaxis: axis,
  };
  return { ...layout, template: { layout: theme } };
}

function draw(plot) {
  drawn.add(plot);
  const { data, layout } = JSON.parse(plot.nextElementSibling.textContent);
  const zoomable = !layout.xaxis.fixedrange;
  // The buttons are listed so that none can send the data anywhere.
  const buttons = zoomable ? ["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "resetScale2d", "toImage"] : ["toImage"];
  Plotly.react(plot, data, themed({ ...layout, uirevision: 1 }), {
    responsive: true,
    displaylogo: false,
    typesetMath: false,
    modeBarButtons: [buttons],
    toImageButtonOptions: { format: "svg", filename: plot.dataset.name },
  });
}

function drawLazily() {
  const drawOnce = (plot) => drawn.has(plot) || draw(plot);
  const observer = new IntersectionObserver(
    (entries) => entries.forEach((entry) => entry.isIntersecting && drawOnce(entry.target)),
    { rootMargin: "300px" },
  );
  plots.forEach((plot) => observer.observe(plot));
  addEventListener("beforeprint", () => plots.forEach(drawOnce));
  // The rest follow one at a time, so that the page answers in between.
  const drawNext = () => {
    const next = plots.find((plot) => !drawn.has(plot));
    if (next) setTimeout(() => (drawOnce(next), drawNext()), 50);
  };
  drawNext();
}

function setTheme(dark) {
  root.className = dark ? "dark" : "light";
  drawn.forEach(draw);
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
}

function filterRows(input) {
  const words = input.value.toLowerCase().split(/\s+/);
  for (const row of input.nextElementSibling.querySelector("tbody").rows) {
    const text = [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase();
    row.hidden = !words.every((word) => text.includes(word));
  }
}

function showCell(picker) {
  for (const part of document.querySelectorAll("[data-cell]")) part.hidden = part.dataset.cell !== picker.value;
}

function on(selector, event, handle) {
  for (const element of document.querySelectorAll(selector)) element.addEventListener(event, () => handle(element));
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
setTheme(prefersDark.matches);
prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
on("#theme", "click", () => setTheme(root.className !== "dark"));
on("th", "click", sortBy);
on("td code", "click", (name) => name.classList.add("whole"));
on(".filter", "input", filterRows);
on("#cell", "change", showCell);
document.querySelectorAll("#cell").forEach(showCell); // a reload may keep the earlier choice
drawLazily();

// Shows a chart: gives its template its data, and adds a tooltip, a table and saving. How a chart
// looks is decided in Python, in report/chart_templates.py; report/chart_data.py describes the data.
// On the whole page, users' text only ever becomes text nodes and data values.
const byId = (id) => document.getElementById(id);
const [data, templates] = ["data", "templates"].map((id) => JSON.parse(byId(id).textContent));

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function table(header, rows) {
  const line = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell ?? "")));
  const body = element("tbody", "", ...rows.map((row) => line("td", row)));
  const whole = element("table", "data", element("thead", "", line("th", header)), body);
  return Object.assign(element("div", "scroll", whole), { tabIndex: 0 });
}

// The chart's template, with its data sets and parameters filled in. It gets the same scale of values
// as the charts `beside` it.
function filled(chart, beside) {
  const template = templates[chart.template];
  const { place, series } = template.usermeta;
  const places = Array.isArray(chart.places) ? chart.places : [...Array(chart.places).keys()];
  const rows = chart.series.flatMap(([name, columns]) =>
    places.map((at, index) => {
      const values = Object.entries(columns).map(([column, each]) => [column, each[index]]);
      return { [place]: at, [series]: name, ...Object.fromEntries(values) };
    }),
  );
  const columns = beside.flatMap(({ series }) => series.flatMap(([, { mean, low, high }]) => [mean, low, high]));
  const numbers = columns.flat().filter(Number.isFinite);
  const ends = numbers.length ? [Math.min(...numbers), Math.max(...numbers)] : [0, 1];
  const reach = Math.max(...beside.map((other) => other.reach ?? 0));
  const values = { place_names: places, series_names: chart.series.map(([name]) => name), ends, reach };
  const params = template.params.map((p) => (p.name in values ? { ...p, value: values[p.name] } : p));
  const named = { rows, places: places.map((at) => ({ [place]: at })), events: chart.events ?? [] };
  return { ...template, params, datasets: { ...template.datasets, ...named } };
}

// Reading values

function inWords({ mean, low, high, n, verdict }) {
  if (mean === null) return "not measured";
  const short = (number) => Number(number.toPrecision(4));
  const interval = low == null || high == null ? "" : ` [${short(low)}, ${short(high)}]`;
  return [`${short(mean)}${interval}`, n && `n = ${n}`, verdict].filter(Boolean).join(", ");
}

// Every series at one place. The tooltip's library takes HTML, which outerHTML escapes.
function tooltip({ usermeta: { place, series }, datasets }, pointed) {
  const rows = datasets.rows.filter((row) => String(row[place]) === String(pointed[place]));
  const lines = rows.map((row) => element("tr", "", element("td", "", row[series]), element("td", "", inWords(row))));
  return element("div", "", element("strong", "", `${place} ${pointed[place]}`), element("table", "", ...lines)).outerHTML;
}

function tableOf({ usermeta: { place, series }, datasets }) {
  const names = [...new Set(datasets.rows.map((row) => row[series]))];
  const cells = (at) => datasets.rows.filter((row) => row[place] === at).map(inWords);
  return table([place, ...names], datasets.places.map((row) => [row[place], ...cells(row[place])]));
}

// Saving

// As in storage.as_csv, text that a spreadsheet would run as a formula gets an apostrophe in front.
function asCsv(rows) {
  const header = [...new Set(rows.flatMap(Object.keys))];
  const cell = (value) => {
    if (typeof value !== "string") return value ?? "";
    return `"${value.replace(/^(?=\s*[=+\-@])/, "'").replaceAll('"', '""')}"`;
  };
  const lines = [header, ...rows.map((row) => header.map((name) => row[name]))];
  return lines.map((line) => `${line.map(cell).join(",")}\n`).join("");
}

// A picture leaves the page's caption behind, so it is drawn again, at the same size, with a title.
async function picture(spec, shown, [text, ...notes], format) {
  const subtitle = notes.flatMap((note) => note.match(/\S.{0,79}(?=\s|$)|\S+/g) ?? []);
  const size = { width: shown.width(), height: shown.height(), autosize: "pad", padding: 12 };
  const titled = { ...spec, ...size, title: { text, subtitle, anchor: "start" } };
  const { view, finalize } = await vegaEmbed(element("div", ""), titled, { renderer: "svg", actions: false });
  const content = format === "svg" ? await view.toSVG() : await view.toCanvas(3);
  finalize();
  return format === "svg" ? new Blob([content], { type: "image/svg+xml" }) : new Promise((done) => content.toBlob(done));
}

function download(words, format, blob) {
  const name = words.toLowerCase().match(/[\p{L}\p{N}]+/gu).join("_").slice(0, 80);
  const link = Object.assign(element("a", ""), { href: URL.createObjectURL(blob), download: `${name}.${format}` });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

// A chart is drawn when it comes near the screen, so that a long page opens at once.

const nearScreen = new IntersectionObserver(
  (entries) => entries.forEach((entry) => entry.isIntersecting && entry.target.draw()),
  { rootMargin: "300px" },
);
addEventListener("beforeprint", () => {
  for (const holder of document.querySelectorAll(".chart")) if (holder.checkVisibility()) holder.draw();
});

// `about` says what the chart is of, for a saved picture: the exhibit, the claim or the case.
function figure(chart, run, about, beside = [chart]) {
  const spec = filled(chart, beside);
  const holder = element("div", "chart");
  holder.style.height = `${spec.height}px`;
  const options = { renderer: "svg", actions: false, tooltip: { formatTooltip: (pointed) => tooltip(spec, pointed) } };
  holder.draw = () => (holder.drawn ??= vegaEmbed(holder, spec, options));
  nearScreen.observe(holder);

  const button = (text, onclick) => Object.assign(element("button", "", text), { onclick });
  const numbers = Object.assign(element("div", "numbers"), { hidden: true });
  const unfold = button("Table", () => {
    numbers.replaceChildren(tableOf(spec));
    numbers.hidden = !numbers.hidden;
    unfold.ariaExpanded = !numbers.hidden;
  });
  unfold.ariaExpanded = false;
  const lines = [chart.title, about, run.model + (run.sample ? ", on the bundled sample" : ""), chart.note ?? ""];
  const save = async (format) => {
    const csv = () => new Blob([asCsv(spec.datasets.rows)], { type: "text/csv" });
    const blob = format === "csv" ? csv() : await picture(spec, (await holder.draw()).view, lines, format);
    download(`${chart.title} ${about}`, format, blob);
  };
  const saves = ["svg", "png", "csv"].map((format) => button(format.toUpperCase(), () => save(format)));
  const note = [data.runs.length > 1 && run.name, chart.note].filter(Boolean).join(": ");
  const caption = element("figcaption", "", element("strong", "", chart.title), element("div", "note", note));
  return element("figure", "", caption, holder, element("div", "tools", unfold, ...saves), numbers);
}

function replaceFigures(panels, figures) {
  for (const holder of panels.querySelectorAll(".chart")) {
    nearScreen.unobserve(holder);
    holder.drawn?.then((drawn) => drawn.finalize());
  }
  panels.replaceChildren(...figures);
}

// Embeds a figure's Vega-Lite chart, with a caption, a table and buttons that save it. embedding.py
// describes a figure. On the whole page, users' text only ever becomes text nodes and data values.
const byId = (id) => document.getElementById(id);
const [data, charts] = ["data", "charts"].map((id) => JSON.parse(byId(id).textContent));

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

// A row whose cells are lists stands for one row per item.
function unfolded(row) {
  const cells = (index) => Object.entries(row).map(([name, cell]) => [name, Array.isArray(cell) ? cell[index] : cell]);
  return row.mean.map((_, index) => Object.fromEntries(cells(index)));
}

function tableOf(rows) {
  const header = Object.keys(rows[0]);
  const cell = (row, name) => row[name] ?? (name === "mean" ? "not measured" : "");
  return table(header, rows.map((row) => header.map((name) => cell(row, name))));
}

// The rows of the place that is pointed at. The tooltip's library takes HTML, which outerHTML escapes.
function tooltip(rows, pointed) {
  const [[column, place]] = Object.entries(pointed);
  return tableOf(rows.filter((row) => row[column] === place)).outerHTML;
}

// Saving

// As in storage.as_csv, text that a spreadsheet would run as a formula gets an apostrophe in front.
function asCsv(rows) {
  const header = Object.keys(rows[0]);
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
  const size = { width: shown.width(), autosize: "pad", padding: 12 };
  const titled = { ...spec, ...size, title: { text, subtitle, anchor: "start" } };
  const { view, finalize } = await vegaEmbed(element("div", ""), titled, { renderer: "svg", actions: false });
  const content = format === "svg" ? await view.toSVG() : await view.toCanvas(3);
  finalize();
  return format === "svg" ? new Blob([content], { type: "image/svg+xml" }) : new Promise((done) => content.toBlob(done));
}

function download(words, format, blob) {
  const whole = words.toLowerCase().match(/[\p{L}\p{N}]+/gu).join("_");
  const name = whole.length > 100 ? `${whole.slice(0, 50)}_${whole.slice(-50)}` : whole; // the data set comes last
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

// `about` says what the figure is of, for a saved picture: the exhibit, the claim or the case.
function embed(figure, run, about) {
  const rows = figure.rows.flatMap(unfolded);
  if (figure.unread) for (const row of rows) row.readable = row.layer < figure.unread ? "no" : "yes";
  const params = Object.entries(figure.params).map(([name, value]) => ({ name, value }));
  const spec = { ...charts[figure.chart], data: { values: rows }, params };
  const holder = element("div", "chart");
  const options = { renderer: "svg", actions: false, tooltip: { formatTooltip: (pointed) => tooltip(rows, pointed) } };
  holder.draw = () => (holder.drawn ??= vegaEmbed(holder, spec, options));
  nearScreen.observe(holder);

  const button = (text, onclick) => Object.assign(element("button", "", text), { onclick });
  const numbers = Object.assign(element("div", "numbers"), { hidden: true });
  const unfold = button("Table", () => {
    numbers.replaceChildren(tableOf(rows));
    numbers.hidden = !numbers.hidden;
    unfold.ariaExpanded = !numbers.hidden;
  });
  unfold.ariaExpanded = false;
  const lines = [figure.title, about, run.model + (run.sample ? ", on the bundled sample" : ""), figure.note];
  const save = async (format) => {
    const csv = () => new Blob([asCsv(rows.map((row) => ({ ...row, figure: figure.title, of: about, run: run.name })))], { type: "text/csv" });
    const blob = format === "csv" ? csv() : await picture(spec, (await holder.draw()).view, lines, format);
    download(`${data.runs.length > 1 ? run.id : ""} ${figure.title} ${about}`, format, blob);
  };
  const saves = ["svg", "png", "csv"].map((format) => button(format.toUpperCase(), () => save(format)));
  const note = [data.runs.length > 1 && run.name, figure.note].filter(Boolean).join(": ");
  const caption = element("figcaption", "", element("strong", "", figure.title), element("div", "note", note));
  return element("figure", "", caption, holder, element("div", "tools", unfold, ...saves), numbers);
}

function replaceFigures(panels, figures) {
  for (const holder of panels.querySelectorAll(".chart")) {
    nearScreen.unobserve(holder);
    holder.drawn?.then((drawn) => drawn.finalize());
  }
  panels.replaceChildren(...figures);
}

// Draws the report's charts and runs its viewer. Users' text only ever becomes text nodes.
"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function table(header, rows) {
  const line = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell ?? "")));
  const body = element("tbody", "", ...rows.map((row) => line("td", row)));
  return element("table", "data", element("thead", "", line("th", header)), body);
}

function fill(select, names) {
  select.replaceChildren(...names.map((name) => new Option(name)));
}

// Charts

// The same rule as `colour` in results/charts.py: no two series of a chart share a colour.
function coloursOf(names, areConditions) {
  const known = areConditions ? data.conditions : Object.keys(data.colours);
  const fixed = names.map((name) => known.includes(name) && data.colours[name]);
  const free = [...(areConditions ? [] : data.palette), ...data.more_colours].filter((shade) => !fixed.includes(shade));
  return fixed.map((shade, i) => shade || (free.shift() ?? `hsl(${(i * 137.5) % 360}, 65%, 55%)`));
}

function encodings(exhibit, values) {
  const names = [...new Set(values.map((point) => point.series))];
  const range = coloursOf(names, exhibit.series === "condition");
  const legend = { orient: "top", title: null, columns: 3, symbolType: "square", symbolOpacity: 1 };
  const depth = {
    type: "quantitative",
    title: "Relative depth",
    scale: { domain: [0, 1] },
    axis: { values: [0, 0.25, 0.5, 0.75, 1], format: ".2~f" },
  };
  const named = { field: "x", type: "nominal", title: exhibit.x, sort: null, axis: { labelAngle: 0 } };
  const number = (field) => ({ field, type: "quantitative", format: ".3~g" });
  return {
    depth,
    named,
    color: { field: "series", type: "nominal", scale: { domain: names, range }, legend },
    y: (field) => ({ field, type: "quantitative", title: exhibit.y_title }),
    tooltip: [
      { field: "x", title: exhibit.x },
      { field: "series", title: exhibit.series },
      ...["mean", "low", "high"].map(number),
    ],
  };
}

const MARKS = {
  curves({ depth, color, y, tooltip }, values) {
    const band = { mark: { type: "area", opacity: 0.16 }, encoding: { y: y("low"), y2: { field: "high" } } };
    const line = { mark: { type: "line", point: { opacity: 0 } }, encoding: { y: y("mean"), tooltip } };
    const layer = values.some((point) => point.low != null) ? [band, line] : [line];
    return { encoding: { x: { ...depth, field: "depth" }, color }, layer };
  },
  bars({ named, color, y, tooltip }) {
    return {
      encoding: { x: named, xOffset: { field: "series", sort: color.scale.domain } },
      layer: [
        { mark: "bar", encoding: { y: y("mean"), color, tooltip } },
        { mark: "rule", encoding: { y: y("low"), y2: { field: "high" } } },
      ],
    };
  },
  heatmap({ depth, named, tooltip }, values, exhibit, reach) {
    const range = [data.colours.fake, "#FFFFFF", data.colours.gold];
    const scale = { domain: [-reach, 0, reach], range, interpolate: "lab" };
    const byDepth = { x: { ...depth, field: "start" }, x2: { field: "end" } };
    const byName = { x: { ...named, axis: { labelAngle: 0, labelExpr: "datum.value[0]" } } };
    const encoding = {
      ...(exhibit.x === "layer" ? byDepth : byName),
      y: { field: "series", type: "nominal", title: null, sort: null },
      color: { field: "mean", type: "quantitative", title: exhibit.y_title, scale },
      tooltip,
    };
    return { mark: "rect", encoding };
  },
};

// Adds a figure to `panels`, which has to be on the page already, so that it has a width.
function draw(panels, caption, exhibit, points, layers, reach) {
  const chart = element("div", "chart");
  panels.append(element("figure", "", element("figcaption", "", ...caption), chart));
  const values = points.map(([x, series, mean, low, high]) => {
    const place = { start: x / layers, depth: (x + 0.5) / layers, end: (x + 1) / layers };
    return { x, series, mean, low, high, ...place };
  });
  const spec = {
    data: { values },
    width: "container",
    height: 170,
    config: { view: { stroke: null }, axis: { gridColor: "#E8E8E8", titleFontWeight: "normal" } },
    ...MARKS[exhibit.mark](encodings(exhibit, values), values, exhibit, reach),
  };
  vegaEmbed(chart, spec, { renderer: "svg", actions: false }).then((drawn) => (chart.drawn = drawn));
}

function clear(panels) {
  for (const chart of panels.querySelectorAll(".chart")) chart.drawn?.finalize();
  panels.replaceChildren();
}

// Heatmaps of one run share a colour scale if they show the same component or measure.
function reachOf(part, title) {
  const kind = (name) => name.split(", ").findLast((word) => word !== "control");
  const alike = Object.entries(part.panels).filter(([name]) => kind(name) === kind(title));
  return Math.max(...alike.flatMap(([, points]) => points.map((point) => Math.abs(point[2])))) || 1;
}

function showView(panels, exhibit, view) {
  clear(panels);
  for (const title of new Set(view.runs.flatMap((part) => Object.keys(part?.panels ?? {})))) {
    view.runs.forEach((part, index) => {
      const run = data.runs.length > 1 ? `${data.runs[index].name}: ` : "";
      const points = part?.panels[title];
      if (!points) return panels.append(element("p", "note", `${run}no rows for this`));
      const caption = [element("strong", "", title), element("div", "note", run + part.note)];
      draw(panels, caption, exhibit, points, part.layers, reachOf(part, title));
    });
  }
}

for (const section of document.querySelectorAll(".exhibit:has(select)")) {
  const exhibit = data.exhibits[section.dataset.paper][section.dataset.index];
  const select = section.querySelector("select");
  const show = () => showView(section.querySelector(".panels"), exhibit, exhibit.views[select.selectedIndex]);
  select.onchange = show;
  setTimeout(show); // one at a time, so that the claims can be read meanwhile
}

// The viewer

const BUILT_IN = ["context", "key", "query", "subject", "answer_prompt"]; // the user's spans are plain yellow marks
let listed = [];
const question = () => listed[byId("question").selectedIndex];

function listQuestions() {
  const wanted = byId("search").value.toLowerCase();
  listed = data.questions[byId("run").selectedIndex].filter(
    (entry) => `${entry.id} ${entry.question}`.toLowerCase().includes(wanted) && (entry.flips.length || !byId("flipped").checked),
  );
  fill(byId("question"), listed.map((entry) => entry.question.slice(0, 100)));
  byId("case").hidden = !listed.length;
  byId("nothing").hidden = listed.length > 0;
  if (listed.length) showQuestion();
}

function showQuestion() {
  const { id, question: text, answers, cases, flips } = question();
  const known = answers.length ? `Right answers: ${answers.slice(0, 8).join("; ")}. ` : "";
  byId("about").replaceChildren(element("strong", "", text), element("span", "note", ` ${known}${id}`));
  const rows = cases.map((entry) => [entry.name, entry.response, { true: "yes", false: "no" }[entry.right], entry.key]);
  byId("answers").replaceChildren(table(["Condition", "Response", "Holds a right answer", "Key"], rows));
  const header = ["Condition", "Neurons", "Setting", "Before", "After"];
  const none = element("p", "note", "None, or 07 did not test this question.");
  byId("flips").replaceChildren(flips.length ? table(header, flips) : none);
  const before = byId("condition").value || "gold";
  fill(byId("condition"), cases.map((entry) => entry.name));
  const exact = cases.findIndex((entry) => entry.name === before);
  const kept = exact < 0 ? cases.findIndex((entry) => entry.name.startsWith(`${before} `)) : exact;
  byId("condition").selectedIndex = kept < 0 ? cases.length - 1 : kept;
  showCase();
}

function showCase() {
  const mark = (text, span) => Object.assign(element("mark", BUILT_IN.includes(span) ? span : "", text), { title: span });
  const { prompt, curves } = question().cases[byId("condition").selectedIndex];
  byId("prompt").replaceChildren(...prompt.map(([text, span]) => (span ? mark(text, span) : text)));
  clear(byId("curves"));
  if (!Object.keys(curves).length) byId("curves").append(element("p", "note", "No analysis has measured this case."));
  for (const [title, lines] of Object.entries(curves)) {
    const points = Object.entries(lines).flatMap(([name, values]) => values.map((value, layer) => [layer, name, value]));
    const exhibit = { mark: "curves", x: "layer", series: "curve", y_title: title.split(": ").pop().split(" at ")[0] };
    draw(byId("curves"), [element("strong", "", title)], exhibit, points, data.runs[byId("run").selectedIndex].layers);
  }
}

byId("run").onchange = byId("search").oninput = byId("flipped").onchange = listQuestions;
byId("question").onchange = showQuestion;
byId("condition").onchange = showCase;
listQuestions();

// Paint an answer's sources by their effect on one of its sentences, or with none chosen on all.
for (const answer of document.querySelectorAll(".answer")) {
  const bySource = JSON.parse(answer.dataset.effects), buttons = [...answer.querySelectorAll("button")];
  const paint = chosen => {
    const effects = bySource.map(each => chosen < 0 ? each.reduce((a, b) => a + b) : each[chosen]);
    const full = Math.max(5, ...effects);  // in nats, so that a weak best source stays pale
    answer.querySelectorAll(".source").forEach((source, index) => {
      source.style.background = `rgba(86, 180, 233, ${Math.max(effects[index], 0) / full})`;
      source.title = `${effects[index].toFixed(1)} nats`;
    });
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === chosen));
  };
  buttons.forEach((button, index) => {
    button.onclick = () => paint(button.getAttribute("aria-pressed") === "true" ? -1 : index);
  });
  paint(-1);
}

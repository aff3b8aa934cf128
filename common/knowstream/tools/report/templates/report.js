// Runs the page. Its address holds a place and all that the reader has chosen, as in
// #viewer?question=nq%2F7&condition=fake. A control only changes the address, and `show` follows it.
function address() {
  const [, place, query] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  return { place, state: new URLSearchParams(query) };
}

// Goes to an address with these changes. An empty value takes its name out.
function go(place, changes = {}, { replace = false } = {}) {
  const { state } = address();
  for (const [name, value] of Object.entries(changes)) value ? state.set(name, value) : state.delete(name);
  const hash = `#${place}${state.size ? `?${state}` : ""}`;
  history[replace || hash === location.hash ? "replaceState" : "pushState"](null, "", hash);
  show();
}

function show() {
  const { state } = address();
  for (const select of document.querySelectorAll(".exhibit select")) showExhibit(select.closest(".exhibit"), state);
  if (answers.length) showAnswers(state);
  if (byId("viewer")) showViewer(state);
}

function showExhibit(section, state) {
  const views = data.exhibits[section.id];
  const view = views.find(({ name }) => name === state.get(section.id)) ?? views[0];
  section.querySelector("select").value = view.name;
  if (section.view === view) return;
  section.view = view;
  const about = `${section.querySelector("h3").textContent}; ${view.name}`;
  const panel = (figure, index) =>
    figure ? embed(figure, data.runs[index], about) : element("p", "note", `${data.runs[index].name}: not measured`);
  replaceFigures(section.querySelector(".panels"), view.panels.flatMap((byRun) => byRun.map(panel)));
}

// Scrolls to the address's place, and unfolds it if it is a claim, an answer or a step.
function reveal() {
  const { place, state } = address();
  const target = (place === ANSWERS && answerNamed(state.get("answer"))) || byId(place);
  if (target instanceof HTMLDetailsElement) target.open = true;
  target?.scrollIntoView();
}

for (const [name, byRun] of Object.entries(data.claims)) {
  const about = byId(name).querySelector("summary > span").textContent;
  byId(name).querySelectorAll(".panels").forEach((panels, index) => {
    replaceFigures(panels, byRun[index].map((figure) => embed(figure, data.runs[index], about)));
  });
}

for (const select of document.querySelectorAll(".exhibit select")) {
  const { id } = select.closest(".exhibit");
  select.onchange = () => go(id, { [id]: select.value });
}

for (const name of byId("viewer") ? ["run", "search", "only", "question", "condition"] : []) {
  byId(name).addEventListener(name === "search" ? "input" : "change", () => {
    const { state } = address();
    const run = data.runs.length > 1 ? choice(state).run.id : null;
    const replace = name === "search" && state.has("search"); // Back undoes a search, and not a letter
    go("viewer", { run, ...afterChange(state, name, byId(name).value) }, { replace });
  });
}

// A link within the page changes the place, and keeps the choices.
for (const link of document.querySelectorAll("a[href^='#']")) {
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(link.hash.slice(1));
    reveal();
  };
}

addEventListener("hashchange", () => (show(), reveal()));
show();
reveal();

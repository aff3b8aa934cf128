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
  history.replaceState({ scrolled: scrollY }, ""); // so that Back returns to where the reader was
  history[replace || hash === location.hash ? "replaceState" : "pushState"](null, "", hash);
  show();
}

// Whether an input only goes on with a search. Back undoes a whole search, and not a letter.
function goesOn(field, before) {
  const wasDeleting = field.isDeleting;
  field.isDeleting = Boolean(before?.startsWith(field.value));
  return field.isDeleting ? wasDeleting : before ? field.value.startsWith(before) : wasDeleting;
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
  const [absent, tested] = [".absent", ".tested"].map((name) => section.querySelector(name));
  absent.hidden = !state.has(section.id) || view.name === state.get(section.id);
  absent.textContent = `The address asks for “${state.get(section.id)}”, which this page lacks. It shows “${view.name}”.`;
  const claim = state.get("claim");
  const [flow, stages] = data.tested[claim]?.exhibit === section.id ? data.tested[claim].where : [];
  tested.hidden = !flow;
  tested.textContent = `${claim} is tested on the panel ${flow}, which comes first, in ${stages}.`;
  if (section.shown === `${view.name} ${flow}`) return;
  section.shown = `${view.name} ${flow}`;
  const about = `${section.querySelector("h3").textContent}; ${view.name}`;
  const panel = (figure, index) =>
    figure ? embed(figure, data.runs[index], about) : element("p", "note", `${data.runs[index].name}: not measured`);
  const isTested = (byRun) => byRun.some((figure) => figure?.title.startsWith(`${flow}:`));
  const panels = view.panels.toSorted((a, b) => isTested(b) - isTested(a));
  replaceFigures(section.querySelector(".panels"), panels.flatMap((byRun) => byRun.map(panel)));
}

// Scrolls to the address's place, and unfolds it if it is a claim, an answer or a step. The
// keyboard's focus goes there too.
function reveal() {
  const { place, state } = address();
  const target = (place === ANSWERS && answerNamed(state.get("answer"))) || byId(place);
  if (!target) return;
  const isFolded = target instanceof HTMLDetailsElement;
  if (isFolded) target.open = true;
  else target.tabIndex = -1;
  target.scrollIntoView();
  (isFolded ? target.querySelector("summary") : target).focus({ preventScroll: true });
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
    const replace = name === "search" && goesOn(byId(name), state.get(name));
    go("viewer", { run, ...afterChange(state, name, byId(name).value) }, { replace });
  });
}

// A link within the page changes the place, and keeps the choices.
for (const link of document.querySelectorAll("a[href^='#']")) {
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(link.hash.slice(1), { claim: link.dataset.claim });
    reveal();
  };
}

addEventListener("hashchange", () => {
  show();
  history.state ? scrollTo(0, history.state.scrolled) : reveal();
});
show();
reveal();

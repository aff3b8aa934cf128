// The viewer of single questions. It keeps no state: `showViewer` fills its menus and its content
// from the address's `run`, `search`, `only`, `question` and `condition`, so that they always agree.
const BUILT_IN_SPANS = ["context", "key", "query", "subject", "answer_prompt"];
const FOLLOWED = {
  passage: "It followed the false passage.",
  memory: "It followed its memory: the answer that it gives with no passage, right or wrong.",
  neither: "The response holds neither that answer in full nor the one that the model gives with no passage.",
};

// Without case and accents, so that "zurich" finds "Zürich". Unicode does not take these letters apart.
const PLAIN = { ø: "o", ł: "l", đ: "d", ð: "d", ħ: "h", ŧ: "t", ı: "i", ß: "ss", æ: "ae", œ: "oe", þ: "th" };
const WHOLE = new RegExp(`[${Object.keys(PLAIN).join("")}]`, "g");
const folded = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().replace(WHOLE, (letter) => PLAIN[letter]);
// Without the quotes and the punctuation around them.
const wordsOf = (text) => folded(text).match(/[^\s\p{P}](?:\S*[^\s\p{P}])?/gu) ?? [];
const holdsAll = (text, words) => words.every((word) => text.includes(word));

// The prompt's instruction and examples are in no span. They are in every case, and are not searched.
function searchedText(question, entry) {
  const inSpans = entry.prompt.map(([text, span]) => (span ? text : " ")).join("");
  const flipped = entry.flips.map((flip) => flip.at(-1));
  return folded([question.id, question.question, ...question.answers, inSpans, entry.is_readers ? "" : entry.response, ...flipped].join("\n"));
}

const isKept = (entry, only) => !only || (only === "flipped" ? entry.flips.length > 0 : entry.followed === only);

// The questions with a case that passes the filters, each with those cases. A hit in the question
// itself comes before a hit in a passage or a response.
function matching(run, search, only) {
  const words = wordsOf(search);
  const isHit = (question, entry) => !words.length || holdsAll((entry.searched ??= searchedText(question, entry)), words);
  return run.questions
    .map((question) => ({
      question,
      cases: question.cases.filter((entry) => isKept(entry, only) && isHit(question, entry)),
      inQuestion: holdsAll(folded(`${question.id} ${question.question}`), words),
    }))
    .filter((match) => match.cases.length)
    .sort((a, b) => b.inQuestion - a.inQuestion);
}

// The case of that name, or else one of its condition, or else a gold one, or else the last.
function closest(cases, name) {
  const ofCondition = (condition) => cases.find((entry) => entry.condition === condition);
  return cases.find((entry) => entry.name === name) ?? ofCondition(name?.split(" ")[0]) ?? ofCondition("gold") ?? cases.at(-1);
}

// What an address chooses. If that is not on the page, something else is chosen, and `absent` says so.
function choice(state) {
  const run = data.runs.find((run) => run.id === state.get("run")) ?? data.runs[0];
  const only = [...byId("only").options].find((option) => option.value === state.get("only"))?.value ?? "";
  const search = state.get("search") ?? "";
  const matches = matching(run, search, only);
  const match = matches.find(({ question }) => question.id === state.get("question")) ?? matches[0];
  const isAsked = (entry) => entry.name === state.get("condition") && isKept(entry, only);
  const entry = match && (match.question.cases.find(isAsked) ?? closest(match.cases));
  const shown = { run: run.id, question: match?.question.id, condition: entry?.name };
  const absent = Object.keys(shown).filter((name) => state.has(name) && state.get(name) !== shown[name]);
  return { run, only, search, matches, question: match?.question, entry, absent };
}

// The state after a control has changed. The question and the condition stay if they still match,
// but a new search goes to its best hit. A condition that the filter would not keep ends the filter.
function afterChange(state, name, value) {
  const before = choice(state);
  state.set(name, value);
  if (name === "condition") {
    const stays = isKept(before.question.cases.find((entry) => entry.name === value), before.only);
    return { question: before.question.id, condition: value, only: stays && before.only };
  }
  const { matches } = choice(state);
  const wanted = name === "question" ? value : name !== "search" && before.question?.id;
  const match = matches.find(({ question }) => question.id === wanted) ?? matches[0];
  return { [name]: value, question: match?.question.id, condition: match && closest(match.cases, before.entry?.name).name };
}

function fill(select, options, chosen) {
  select.replaceChildren(...options.map(([value, text]) => new Option(text, value, false, value === chosen)));
}

function showViewer(state) {
  const { run, only, search, matches, question, entry, absent } = choice(state);
  fill(byId("run"), data.runs.map(({ id, name }) => [id, name]), run.id);
  if (byId("search").value !== search) byId("search").value = search;
  byId("only").value = only;
  const others = run.total > run.questions.length ? ` The run has ${run.total}; --viewed sets how many the page holds.` : "";
  byId("matches").textContent = `${matches.length} of this page's ${run.questions.length} questions and facts match.${others}`;
  byId("absent").hidden = !absent.length;
  byId("absent").textContent = `The address asks for ${absent.map((name) => `the ${name} “${state.get(name)}”`).join(" and ")}, which this page cannot show.`;
  byId("case").hidden = !question;
  if (!question) return;
  const label = (match) => match.question.question.slice(0, 100) + (match.inQuestion ? "" : " (hit in a passage or an answer)");
  fill(byId("question"), matches.map((match) => [match.question.id, label(match)]), question.id);
  fill(byId("condition"), question.cases.map(({ name }) => [name, name]), entry.name);
  if (byId("case").entry !== entry) showCase(run, question, (byId("case").entry = entry));
  highlight(wordsOf(search));
}

function showCase(run, question, entry) {
  const known = question.answers.length ? `Right answers: ${question.answers.slice(0, 8).join("; ")}. ` : "";
  byId("about").replaceChildren(element("strong", "", question.question), element("span", "note", ` ${known}${question.id}`));
  const outcome = FOLLOWED[entry.followed] ?? { true: "The response is right.", false: "The response is wrong." }[entry.right] ?? "";
  const planted = entry.planted ? [" The passage states ", element("mark", "context planted", entry.planted), "."] : [];
  const whose = entry.is_readers ? "this model's own answer, which was never served," : entry.is_served ? "the served response" : "the response";
  const said = entry.response === null ? [" there is no response."] : [` ${whose} is “`, element("strong", "", entry.response), "”."];
  byId("response").replaceChildren(`Under ${entry.name}`, ...said, ...planted, ` ${outcome}`);
  const flips = [element("h4", "", `Flipped under ${entry.name} by silencing neurons`), table(["Neurons", "Setting", "Before", "After"], entry.flips)];
  byId("flips").replaceChildren(...(entry.flips.length ? flips : []));

  const marked = ([text, span, isPlanted]) => {
    const classes = [BUILT_IN_SPANS.includes(span) && span, isPlanted && "planted"].filter(Boolean);
    const title = isPlanted ? `${span}, planted answer` : span;
    return span ? Object.assign(element("mark", classes.join(" "), text), { title }) : text;
  };
  byId("prompt").replaceChildren(...entry.prompt.map(marked));
  const figures = entry.figures.map((figure) => embed(figure, run, `${question.id}, ${entry.name}: ${question.question}`));
  const answer = data.runs.length > 1 ? `${run.id}: ${entry.answer}` : entry.answer;
  if (!entry.is_readers && answerNamed(answer)) {
    const href = `#${ANSWERS}?${new URLSearchParams({ answer })}`;
    byId("response").append(" ", Object.assign(element("a", "", "See its verdicts and sources."), { href }));
  }
  replaceFigures(byId("curves"), figures.length ? figures : [element("p", "note", "This case has no curves over the layers.")]);

  const header = ["Condition", "Response", "Right", "Planted answer", "Key (how it was chosen)", "Flipped by"];
  const row = (c) => [c.name, c.response, { true: "yes", false: "no" }[c.right], c.planted, c.key, c.flips.map((flip) => flip[1]).join(", ")];
  byId("answers").replaceChildren(table(header, question.cases.map(row)));
  byId("answers").querySelectorAll("tbody tr")[question.cases.indexOf(entry)].className = "chosen";
}

// Marks the search's words in the case, where they stand letter for letter.
function highlight(words) {
  if (!CSS.highlights) return;
  const ranges = [];
  const pattern = new RegExp(words.map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|"), "gi");
  for (const part of words.length ? document.querySelectorAll("#about, #response, #flips, #prompt mark") : []) {
    const texts = document.createTreeWalker(part, NodeFilter.SHOW_TEXT);
    for (let node; (node = texts.nextNode()); ) {
      for (const { index, 0: word } of node.data.matchAll(pattern)) {
        ranges.push(new StaticRange({ startContainer: node, startOffset: index, endContainer: node, endOffset: index + word.length }));
      }
    }
  }
  CSS.highlights.set("hit", new Highlight(...ranges));
}

// The answers of 09. `showAnswers` follows the address's `find`, `verdict`, `answer` and `sentence`.
const answers = [...document.querySelectorAll(".answer")];
const answerNamed = (name) => answers.find((answer) => answer.dataset.name === name);
const ANSWERS = "sources-of-answers";

// Paints an answer's sources by their score for one of its sentences, or with -1 for all of them.
function paint(answer, chosen) {
  const paintings = JSON.parse(answer.dataset.paintings);
  answer.querySelectorAll(".source").forEach((source, index) => {
    const [score, strength] = (paintings[chosen + 1] ?? paintings[0])[index];
    source.style.setProperty("--strength", strength);
    source.title = `${score} nats`;
  });
  answer.querySelectorAll("button").forEach((button, index) => (button.ariaPressed = index === chosen));
  answer.chosen = chosen;
}

function showAnswers(state) {
  const find = state.get("find") ?? "";
  if (byId("find").value !== find) byId("find").value = find;
  byId("verdict").value = state.get("verdict") ?? "";
  const [words, verdict] = [wordsOf(find), byId("verdict").value];
  const asked = answerNamed(state.get("answer"));
  for (const answer of answers) {
    answer.searched ??= folded([...answer.querySelectorAll(".searched")].map((part) => part.textContent).join("\n"));
    const hasVerdict = !verdict || answer.dataset.verdicts.split(" ").includes(verdict);
    answer.hidden = answer !== asked && !(hasVerdict && holdsAll(answer.searched, words));
    const chosen = answer === asked ? Number(state.get("sentence") ?? -1) : -1;
    if (answer.chosen !== chosen) paint(answer, chosen);
  }
  if (asked) asked.open = true;
  byId("found").textContent = `${answers.filter((answer) => !answer.hidden).length} of this page's ${answers.length} answers are shown.`;
  byId("no-answer").hidden = Boolean(asked) || !state.has("answer");
  byId("no-answer").textContent = `The address asks for the answer “${state.get("answer")}”, which this page does not hold.`;
}

for (const answer of answers) {
  const { name } = answer.dataset;
  answer.querySelector("summary").onclick = (event) => {
    event.preventDefault();
    answer.open = !answer.open;
    go(ANSWERS, { answer: answer.open && name, sentence: null });
  };
  answer.querySelectorAll("button").forEach((button, index) => {
    button.onclick = () => go(ANSWERS, { answer: name, sentence: answer.chosen !== index && String(index) }, { replace: true });
  });
}

for (const name of answers.length ? ["find", "verdict"] : []) {
  byId(name).addEventListener(name === "find" ? "input" : "change", () => {
    const replace = name === "find" && goesOn(byId(name), address().state.get(name));
    go(ANSWERS, { [name]: byId(name).value, answer: null, sentence: null }, { replace });
  });
}

"""Run a measurement over many cases, in batches, by one path for local and remote.

A measurement is `measure(model, cases, cells, **settings) -> rows`. A job is one nnsight session
that works through batches until its time is nearly up, and returns the rows so far.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import nnsight

from knowstream.errors import NoGradients, UserError, gist, progress, warn
from knowstream.hashing import digest
from knowstream.model.check import BEYOND_WINDOW, reach
from knowstream.model.check_advice import LACKS, CannotRun, explained
from knowstream.model.checkpoint import longest_prompt
from knowstream.model.generate import generation_cost, generation_size, respond
from knowstream.model.hardware import batch_tokens_for, release_memory
from knowstream.model.job_body import work
from knowstream.model.load import eager_attention
from knowstream.model.memory import is_out_of_memory
from knowstream.model.portions import Portions
from knowstream.model.proof import Proof
from knowstream.model.remote import JobFailed, JobTimedOut, Server
from knowstream.model.tokens import Tokens
from knowstream.model.traced import PADDING_PER_PASS, Model

Row = dict[str, Any]
Item = tuple[Tokens, list[Row]]  # a case, and the experiments (cells) to measure on it

LOCAL_JOB_SECONDS = 3  # the progress bar moves after each job
CASES_PER_JOB = 1000  # bounds the size of a request
SMALLEST_BATCH_TOKENS = 32
# A job cannot stop within a batch. So a batch sends at most this many times --batch-tokens through
# the model: by default 260,000 tokens, which take a 70B model some minutes.
WORK_PER_BATCH = 64
BATCHES_PER_JOB = 32  # a request holds at most the work of so many such batches
ANSWERING_ROUNDS = 4  # more would keep the model a little busier, but a kill would lose more
TOO_LARGE_CASES = 3  # after so many that do not fit even alone, the rest are not tried

nnsight.register("knowstream")  # or an installed copy would not be sent to the server


class TooLarge(UserError):
    """One case does not fit in memory."""


def one_pass(case: Tokens, cells: list[Row]) -> tuple[int, float]:
    return 1, case.unshared_length()


@dataclass
class Task:
    name: str
    measure: Callable[..., list[Row]]
    settings: dict[str, Any] = field(default_factory=dict)
    alone: bool = False  # one case per batch, and one prompt per pass
    gradients: bool = False
    reduce: Callable[[list[Row]], list[Row]] | None = None  # merges rows before they are sent back
    instead: str = "--method ablation"  # what needs no gradients
    size: Callable[[Tokens, list[Row]], int] | None = None  # a case's share of --batch-tokens
    # A batch's passes, and the tokens that one case sends through the whole model.
    cost: Callable[[Tokens, list[Row]], tuple[int, float]] = one_pass
    # To price a sandbox: a case's `Workload.handed`, and the attributes that the code names.
    handed: Callable[[Tokens], float] = lambda case: 0
    names: Collection[str] = ()
    rounds: int = 1  # a batch may hold this many times --batch-tokens, to be run in turns
    code: str = ""  # a hash of the script's code and data, by which a stored remote job is known
    in_portions: bool = False  # whether a case's variants may be divided between batches
    # For an item that stands for several cases: their batches. It is measured whole, and alone.
    batches_of: Callable[[Tokens], list[Any]] | None = None
    generates: bool = False
    eager: bool = False  # whether the model has to make its attention weights
    # For a script's trace in the fast way: what is known of that way, and the same task without it.
    proof: Proof | None = None
    slowly: Task | None = None


def answering_task(name: str, max_new_tokens: int) -> Task:
    return Task(
        name,
        respond,
        {"max_new_tokens": max_new_tokens},
        size=lambda case, _: generation_size(case, max_new_tokens),
        cost=lambda case, cells: generation_cost(case, cells, max_new_tokens),
        rounds=ANSWERING_ROUNDS,
        generates=True,
    )


def launch(model: Model, job: dict[str, Any], remote: bool | str) -> Any:
    """Run a job and return its result; or, if `remote` is a host, submit it and return its id."""
    result = None
    with model.net.session(remote=remote, blocking=False) as tracer:
        result = nnsight.save(work(model, job))
    return result or tracer.backend.job_id


def size(case: Tokens) -> int:
    return len(case.prompt) + max(map(len, case.answers.values()), default=0)


def pack(
    items: list[Item],
    batch_tokens: int,
    task: Task | None = None,
    per_pass: int = PADDING_PER_PASS,
) -> list[tuple[list[Tokens], list[Row]]]:
    """Batches of neighbours with the same form and cells. Each form's items go short to long.

    A batch ends at its budget of memory or of work, or where padding would cost more than the
    passes of another batch, at `per_pass` tokens each.
    """
    batches: list[tuple[list[Tokens], list[Row]]] = []
    tokens, padding, load, rounds = 0, 0, 0.0, task.rounds if task else 1
    for case, cells in items:
        cases, same = batches[-1] if batches else ([], [])
        share = share_of(case, cells, task)
        passes, more = (task.cost if task else one_pass)(case, cells)
        fits = (len(cases) + 1) * share <= batch_tokens * rounds
        fits &= load + more <= WORK_PER_BATCH * batch_tokens
        # Over that many rounds, the cases and the spread of their lengths both grow so much.
        fits &= len(cases) * share - tokens <= padding * rounds**2
        if cases and fits and cases[0].form == case.form and same == cells:
            cases.append(case)
            tokens, load = tokens + share, load + more
        else:
            batches.append(([case], cells))
            tokens, load = share, more
            padding = per_pass * passes if task else batch_tokens
    return batches


def share_of(case: Tokens, cells: list[Row], task: Task | None) -> int:
    return task.size(case, cells) if task and task.size else size(case)


def in_order(items: list[Item], task: Task) -> list[Item]:
    return sorted(
        items, key=lambda i: (i[0].form, digest(i[1]), share_of(i[0], i[1], task), i[0].key)
    )


def failure_in_trace(error: Exception) -> str | None:
    """What a trace has raised. None for a failure that lies elsewhere, such as a bad key."""
    if isinstance(error, JobFailed):
        return error.cause
    if isinstance(error, UserError | OSError):
        return None
    return f"{type(error).__name__}: {gist(error)}"


@dataclass
class Runner:
    model: Model
    batch_tokens: int  # 0: as many as fit
    precision: str | None  # the run's; a new remote run adopts the server's
    server: Server | None = None
    simulate: bool = False  # nnsight's remote="local"
    opening: list[Any] = field(default_factory=list)  # a cached prefix, for the next job
    gives_gradients: bool = False  # once a job has had gradients, later ones skip the check
    caches: bool = True  # whether passes may use a key-value cache; never with --remote
    portions: Portions = field(default_factory=Portions)
    told: set[tuple[str, str]] = field(default_factory=set)  # which tasks are slow, and why

    def __post_init__(self) -> None:
        self.batch_tokens = self.batch_tokens or batch_tokens_for(self.model)
        self.caches &= not (self.server or self.simulate)

    @property
    def work_per_batch(self) -> int:
        return WORK_PER_BATCH * max(self.batch_tokens, SMALLEST_BATCH_TOKENS)

    @property
    def place(self) -> str:
        return self.server.host if self.server else "local"

    def map(self, task: Task, items: list[Item]) -> Generator[tuple[list[Any], list[Row]]]:
        """The keys of the cases that each job finished, and their rows."""
        left = in_order(items, task)
        too_large: list[TooLarge] = []
        fast, proof = task, task.proof or Proof()
        if why_slow := proof.why_slow:
            self.tell_of_slow_way(fast, left, why_slow)
        try:
            attention = eager_attention(self.model) if task.eager else nullcontext()
            with attention, progress(None, task.name, "case", len(left)) as bar:
                while left and len(too_large) < TOO_LARGE_CASES:
                    task = fast.slowly if why_slow and fast.slowly else fast
                    # One case shows whether the slow way works, or the trace is simply broken.
                    is_trial = why_slow != proof.why_slow
                    some = self.next_job(task, left[:1] if is_trial else left)
                    batch_tokens = self.batch_tokens
                    try:
                        result = self.attempt(task, some)
                    except TooLarge as error:  # the other cases go on
                        too_large.append(error)
                        self.batch_tokens, left = batch_tokens, left[1:]
                        continue
                    if is_trial:
                        proof.why_slow = why_slow
                        self.tell_of_slow_way(fast, left, why_slow)
                    why_slow = result.get("unproven", why_slow)
                    if not result["done"]:
                        self.portions.results.clear()
                        continue
                    if task.in_portions:
                        rows = self.portions.finished(result["rows"], [case for case, _ in some])
                        result = {"rows": rows, "done": [row["case"] for row in rows]}
                        if self.server and not rows:  # the next job asks the same, but is new
                            self.server.forget(task.name)
                    if why_slow != proof.why_slow:  # No case is measured partly in each way.
                        self.portions.results.clear()
                    done = set(result["done"])
                    left = [item for item in left if item[0].key not in done]
                    bar.update(len(done))
                    yield result["done"], result["rows"]
        finally:
            self.opening.clear()
            self.portions.results.clear()
        if too_large:
            raise too_large[0]
        if proof.too_long:
            warn(
                f"{task.name} was not compared with the slow way on prompts of {proof.too_long} "
                "tokens or more, for which that way has too little memory. If you have changed "
                "the trace, try it on shorter prompts with --batch-tokens 64."
            )

    def tell_of_slow_way(self, task: Task, items: list[Item], reason: str) -> None:
        assert task.slowly is not None
        if (task.name, reason) in self.told:
            return
        self.told.add((task.name, reason))
        passes, tokens = self.work_of(task, items)
        slow_passes, slow_tokens = self.work_of(task.slowly, items)
        warn(
            f"{task.name} is measured the slow way: about {slow_passes:,} passes in place of "
            f"{passes:,}, with {slow_tokens / max(tokens, 1):.1f} times the tokens. {reason}"
        )

    def work_of(self, task: Task, items: list[Item]) -> tuple[int, float]:
        """The passes and the tokens that these items send through the model."""
        passes, tokens = 0, 0.0
        for cases, cells in self.batches(replace(task, rounds=1), in_order(items, task)):
            for some in (cases, [case for case in cases if case.is_measured_twice]):
                costs = [task.cost(case, cells) for case in some]
                passes += max((of_case for of_case, _ in costs), default=0)
                tokens += sum(of_case for _, of_case in costs)
        return passes, tokens

    def next_job(self, task: Task, items: list[Item]) -> list[Item]:
        """The first items, as many as one request may hold."""
        load = 0.0
        for count, item in enumerate(items[:CASES_PER_JOB], 1):
            if (load := load + task.cost(*item)[1]) > BATCHES_PER_JOB * self.work_per_batch:
                return items[:count]
        return items[:CASES_PER_JOB]

    def batches(self, task: Task, items: list[Item]) -> list[tuple[list[Tokens], list[Row]]]:
        if task.batches_of:
            return [([item], task.batches_of(item)) for item, _ in items]
        if task.in_portions:
            left_of, limit = self.portions.left_of, self.work_per_batch
            items = [
                (part, cells) for case, cells in items for part in left_of(case, limit, task.alone)
            ]
        if not self.caches and task.rounds > 1:  # new lines could join old ones only in a cache
            task = replace(task, rounds=1)
        budget = 0 if task.alone else self.budget(task)
        return pack(items, budget, task, self.model.padding_per_pass)

    def budget(self, task: Task) -> int:
        """Autograd keeps every activation, so its batches are smaller."""
        return max(self.batch_tokens // 4, 1) if task.gradients else self.batch_tokens

    def attempt(self, task: Task, items: list[Item]) -> dict[str, Any]:
        """One job, with smaller batches each time that it runs out of memory or time."""
        while True:
            try:
                return self.accept(task, self.run(task, items))
            except JobTimedOut:
                lack, fix = "time", "Ask for fewer experiments at a time"
            except Exception as error:
                if not is_out_of_memory(error):
                    if task.slowly and (cause := failure_in_trace(error)):
                        return {"done": [], "unproven": f"The fast way fails with {cause}."}
                    raise
                lack, fix = "memory", "Use shorter passages, a smaller --dtype or a larger device"
            if self.batch_tokens <= SMALLEST_BATCH_TOKENS or (task.alone and lack == "memory"):
                case = " ".join(items[0][0].key).strip()
                raise (TooLarge if lack == "memory" else UserError)(
                    f"{task.name} runs out of {lack} even on one case ({case}). {fix}. What was "
                    "finished is kept."
                )
            self.opening.clear()
            release_memory()
            self.batch_tokens //= 2
            warn(f"out of {lack}; going on with --batch-tokens {self.batch_tokens}.")

    def checks(self, task: Task, items: list[Item]) -> dict[str, int]:
        """For `further_checks`: those that this job needs and the model has not passed."""
        checks = {"generation": 0} if task.generates else {}
        longest = max((size(case) for case, _ in items if case.spans), default=0)
        if (window := reach(self.model)) and longest > window:
            checks["window"] = min(window + BEYOND_WINDOW, longest_prompt(self.model.config))
        return {name: n for name, n in checks.items() if name not in self.model.checked}

    def run(self, task: Task, items: list[Item]) -> dict[str, Any]:
        job = {
            "measure": task.measure,
            "settings": task.settings | ({"proof": task.proof} if task.proof else {}),
            "reduce": task.reduce,
            "gradients": task.gradients and not self.gives_gradients,
            "checks": self.checks(task, items),
            "batches": self.batches(task, items),
            "batch_tokens": self.budget(task),
            "caches": self.caches,
            "rows": self.portions.rows(),
            "opening": [] if self.server or self.simulate else self.opening,
            "precision": self.precision,
            "seconds": self.server.job_seconds if self.server else LOCAL_JOB_SECONDS,
        }
        if self.server is None:
            return launch(self.model, job, "local" if self.simulate else False)
        # A stored job is this job if it asks the same, however it was cut into batches.
        settings = {name: value for name, value in task.settings.items() if not callable(value)}
        cases = [(c.key, c.prompt, c.spans, c.answers, c.runs, cells) for c, cells in items]
        asked = digest(task.code, settings, self.precision, cases)
        host = self.server.host
        return self.server.run(task.name, asked, lambda: launch(self.model, job, host))

    def accept(self, task: Task, result: dict[str, Any]) -> dict[str, Any]:
        self.precision = self.precision or result.get("precision")
        self.model.checked.update(result.get("checked", ()))
        for lack in {*result.get("lacks", ())} - self.model.told - {result.get("lacking")}:
            warn(LACKS[lack])
        self.model.told.update(result.get("lacks", ()))
        if task.proof and "findings" in result:
            task.proof.take_in(result["findings"])
        if result.get("done"):
            self.gives_gradients |= task.gradients
            return result
        if self.server:
            self.server.forget(task.name)
        if "unproven" in result:
            return result
        if "lacking" in result:
            raise CannotRun(result["lacking"])
        if "mistake" in result:
            raise UserError(result["mistake"])
        if "fault" in result:
            raise UserError(
                explained(result["fault"][:300], self.server.host if self.server else None)
            )
        if result.get("no_gradients"):
            raise NoGradients(
                f"{self.place} gives this key no gradients. Use {task.instead}: it needs none."
            )
        raise UserError(
            f"This run is in {self.precision}, but {self.place} runs the model in "
            f"{result['precision']}, and one run never mixes precisions. Build the cases in a new "
            "--run folder with --remote."
        )

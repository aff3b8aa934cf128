"""The model of a run: what the command asks for, what the folder remembers, and loading it.

Nothing here imports torch until a step has something to compute.
"""

from __future__ import annotations

import uuid
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from knowstream.cases import prompts
from knowstream.errors import UserError, warn
from knowstream.model import hub
from knowstream.model.checkpoint import base_of
from knowstream.model.identity import IN_MEMORY, Identity, identify, model_name
from knowstream.run.folder import Run
from knowstream.run.migrate import FORMAT
from knowstream.run.options import Options
from knowstream.run.shards import Shard, Turns, find_shard, launched
from knowstream.version import __version__

if TYPE_CHECKING:
    from knowstream.model.jobs import Runner
    from knowstream.model.load import Loaded

DEFAULTS = {
    "revision": None,
    "precision": None,
    "template": prompts.DEFAULT_TEMPLATE,
    "chat": False,
    "max_new_tokens": 16,
    "seed": 1,
    "key": "response",
}
WHOLE_TOKENS = 256  # the longest response to a served prompt, unless --max-new-tokens says
SIGNATURE = ("model", "template", "chat", "max_new_tokens", "seed", "key")
WHERE = ("model", "revision")  # These say where to find the model. Its files say which one it is.


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("nnsight", "torch", "transformers")}
    return {"knowstream": __version__, **libraries}


class Engine:
    def __init__(self, options: Options, run: Run, anew: bool = False) -> None:
        """An engine that starts `anew` takes nothing from the run but the model's name."""
        if options.host and not options.remote:
            raise UserError("--host has no effect without --remote. Add it, or leave --host out.")
        self.options, self.run, self.anew = options, run, anew
        # No launcher has started a notebook, whatever the environment says.
        shard = Shard() if options.caller.loaded else find_shard(options.shard)
        self.turns = Turns(run, shard, options.caller.estimates)
        self.replaces: Run | None = None  # the user's folder, while `run` is built to replace it
        self.hosted = options.remote and options.host != "local"
        if self.hosted and (options.untrained or run.info.get("untrained")):
            raise UserError(
                "NDIF cannot give a model random weights. Leave --remote out for --untrained."
            )
        given = {
            "model": options.model and model_name(options.model),
            "revision": options.revision,
            "precision": None if self.hosted else options.dtype,
            "template": options.template and prompts.read_template(options.template),
            "chat": options.chat or None,
            "max_new_tokens": options.max_new_tokens,
            "key": options.key,
        }
        self.given = {name: value for name, value in given.items() if value is not None}
        self.kept = {} if anew else run.info
        where = {name: run.info[name] for name in WHERE if name in run.info}
        if self.given.get("model", where.get("model")) != where.get("model"):
            where = {"revision": None}
        self.setup: dict[str, Any] = {**DEFAULTS, **self.kept, **where, **self.given}
        self.known_hashes: dict[str, str] = dict(run.info.get("known_hashes", {}))
        self.setup.setdefault("whole_tokens", options.max_new_tokens or WHOLE_TOKENS)
        self.seed: int = self.setup["seed"] if options.seed is None else options.seed

    def differences(self) -> list[str]:
        """How the command departs from the run, in ways that would make its results wrong."""
        if not self.kept:
            return []
        changes = []
        for name, value in self.given.items():
            then = self.kept.get(name)
            if value == then or (name in WHERE and not self.has_other_model()):
                continue
            values = "" if name == "template" else f" ({then}, not {value})"
            changes.append(f"another {name}{values}")
        return changes

    @property
    def model_name(self) -> str:
        name = self.setup.get("model")
        if not name:
            raise UserError("No model is chosen. Add --model, such as HuggingFaceTB/SmolLM2-135M.")
        return str(name)

    @property
    def lent(self) -> Loaded | None:
        """The model, if the caller has loaded it."""
        lent = self.options.caller.loaded
        return lent if lent and lent.name == self.setup.get("model") else None

    @cached_property
    def revision(self) -> str | None:
        """Locally, a run goes on with its own commit if that is cached, wherever `main` is now.
        A server loads by name, so for --remote the cache is brought up to date if it can be."""
        name, revision = self.model_name, self.setup["revision"]
        if Path(name).is_dir():
            return revision
        if self.hosted:
            with suppress(UserError):
                hub.download(name, revision, weights=False)
                if base := base_of(name, revision):
                    hub.download(*base, weights=False)
            return revision
        commit = self.kept.get("commit", "").partition("+")[0]
        if commit and "revision" not in self.given and hub.cached(name, commit):
            return commit
        return hub.folder_of(name, revision).name

    @cached_property
    def loaded(self) -> Loaded:
        if self.lent:
            return self.lent
        from knowstream.model import load
        from knowstream.model.hosting import refuse_unhostable
        from knowstream.model.remote import resolve_host

        name, revision = self.model_name, self.revision
        if self.hosted:
            refuse_unhostable(name, revision, resolve_host(self.options.host))
        load.forget_if_changed(name, revision)
        if self.hosted:
            return load.load(name, revision, None, None)
        device, ranks = self.options.device, launched()
        if ranks and device in (None, "cuda"):
            device = load.device_of_rank(ranks[2], device)
        self.setup["precision"] = self.setup["precision"] or load.default_precision(
            name, revision, device
        )
        seed = [self.setup["seed"]] if self.setup.get("untrained") else []
        return load.load(name, revision, device, self.setup["precision"], *seed)

    @cached_property
    def identity(self) -> Identity:
        """Of the model that this command would run."""
        if self.lent:
            return self.lent.identity or Identity(self.lent.name, "")
        identity = identify(self.model_name, self.revision, self.known_hashes)
        return identity.untrained(self.setup["seed"]) if self.setup.get("untrained") else identity

    def has_other_model(self) -> bool:
        return bool(self.kept) and not self.identity.is_same_as_stored(self.run.identity)

    def refuse_other_model(self) -> None:
        if not self.has_other_model():
            return
        if self.lent:
            raise UserError(
                f"The model in memory has changed since {self.run.path} was made: in its weights, "
                "settings or tokenizer, or in a hook or what that hook holds. Give it a `run` of "
                "its own, or replace this whole run with `cases` and overwrite=True."
            )
        raise UserError(
            f"{self.setup['model']} has changed since {self.run.path} was made from version "
            f"{self.kept['commit']}: in its weights, configuration or tokenizer. Get "
            "that version back (--revision, for a Hub model), use a new run folder, or build "
            "the cases again with --overwrite."
        )

    def open_run(self) -> None:
        """Check the model, and note where it is now."""
        is_checked = bool(self.kept) and self.is_model_at_hand()
        if is_checked:
            self.refuse_other_model()
        self.run.open_for_writing()
        if is_checked:
            self.remember_model()

    def is_model_at_hand(self) -> bool:
        """Whether to check the model even if there is nothing to measure. A finished step asks the
        Hub nothing, unless the command names another model or revision."""
        if self.lent or any(self.setup[name] != self.kept.get(name) for name in WHERE):
            return True
        if self.kept["commit"].startswith(IN_MEMORY):  # Its rows can be summarised without it.
            return "model" in self.given
        return Path(self.model_name).is_dir()

    def remember_model(self) -> None:
        with self.run.editing() as info:
            if info["model"] != self.setup["model"]:
                info.update({name: self.setup[name] for name in WHERE})
            info["model_hash"] = self.identity.model_hash or info.get("model_hash", "")
            info["known_hashes"] = self.known_hashes

    @cached_property
    def runner(self) -> Runner:
        options, model = self.options, self.loaded.model
        from knowstream.model.estimate import DryRunner
        from knowstream.model.jobs import Runner
        from knowstream.model.remote import Server, resolve_host

        self.refuse_other_model()
        if self.kept and not self.kept.get("model_hash"):
            self.remember_model()
        server = None
        if self.hosted:
            if options.dtype or options.device:
                warn(
                    "the server chooses the precision and device; --dtype and --device are unused."
                )
            limits = options.job_seconds, options.wait_seconds
            folder = self.run.state / f"jobs{self.turns.shard.suffix}"
            server = Server(resolve_host(options.host), self.setup["model"], folder, *limits)
        about = model, options.batch_tokens, self.setup["precision"], server, options.remote
        if options.dry_run:
            return DryRunner(*about, estimates=options.caller.estimates)
        runner = Runner(*about)
        if not self.lent and not self.loaded.is_announced:
            self.announce(runner)
        return runner

    def announce(self, runner: Runner) -> None:
        devices = sorted({str(weight.device) for weight in runner.model.net.parameters()})
        place = runner.server.host if runner.server else " and ".join(devices)
        precision = runner.precision or "the server's precision"
        batches = f"batches of up to {runner.batch_tokens:,} tokens"
        click.echo(f"The model runs on {place}, in {precision}, with {batches}.", err=True)
        self.loaded.is_announced = True

    @cached_property
    def forms(self) -> list[str]:
        """The prompt with a passage and without. A chat template can hold today's date, so the
        run keeps the forms that it began with."""
        forms = prompts.forms(self.setup["template"])
        if self.setup["chat"]:
            forms = [prompts.as_chat(form, self.loaded.encoder.tokenizer) for form in forms]
        return self.kept.get("forms", forms)

    @cached_property
    def fact_forms(self) -> list[str]:
        """The same for facts."""
        if self.kept:
            return self.kept["fact_forms"]
        return prompts.fact_forms(self.loaded.encoder.query_ids)

    @property
    def default_contexts(self) -> str:
        """What --contexts is by default. A run goes on as it began."""
        return self.kept.get("default_contexts", "on-subject")

    def ran(self) -> dict[str, Any]:
        """Where and in which precision this command has run the model; empty if it has not."""
        if "runner" not in vars(self):
            return {}
        return {"ran_on": self.runner.place, "precision": self.runner.precision}

    def close(self) -> None:
        if self.ran() and self.runner.server:
            self.runner.server.close()

    def signature(self) -> list[Any]:
        """All that an answer depends on beside its case and the precision."""
        model = self.identity.model_hash or self.identity.commit
        known = {**self.setup, "model": model, "seed": self.seed}
        return [known[name] for name in SIGNATURE]

    def adopts(self, precision: str) -> bool:
        """Whether work that was stored in this precision is this command's too. A new remote run
        has none of its own yet."""
        self.runner.precision = self.runner.precision or precision
        return self.runner.precision == precision

    def describe(self) -> dict[str, Any]:
        """The head of a new run.json."""
        return {
            "format": FORMAT,
            "id": uuid.uuid4().hex,
            **{name: self.setup[name] for name in ("model", *DEFAULTS, "whole_tokens")},
            **vars(self.identity),
            "known_hashes": self.known_hashes,
            "precision": self.runner.precision,
            "seed": self.seed,
            "forms": self.forms,
            "fact_forms": self.fact_forms,
            "default_contexts": self.default_contexts,
            "serves_prompts": True,
            "layers": self.loaded.model.layers,
            "heads": self.loaded.model.heads,
            "vocabulary": self.loaded.model.config.vocab_size,
            "has_bos": bool(self.loaded.encoder.opening),
            "has_neurons": bool(self.loaded.model.neurons),
            "versions": versions(),
            "made_from": [],
        }

"""The model of a run: what the command asks for, what the folder remembers, and loading it.

Nothing here imports torch until a step has something to compute.
"""

from __future__ import annotations

import uuid
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from knowstream.cases import prompts
from knowstream.errors import UserError, warn
from knowstream.model.weights import fingerprint, model_name, whole_hash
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
SIGNATURE = ("model", "template", "chat", "max_new_tokens", "commit", "seed", "key")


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
        named = {name: value for name, value in run.info.items() if name in ("model", "revision")}
        if self.given.get("model", named.get("model")) != named.get("model"):
            named = {}
        self.setup: dict[str, Any] = {**DEFAULTS, **named, **self.kept, **self.given}
        self.setup.setdefault("whole_tokens", options.max_new_tokens or WHOLE_TOKENS)
        self.seed: int = self.setup["seed"] if options.seed is None else options.seed

    def differences(self) -> list[str]:
        """How the command departs from the run, in ways that would make its results wrong."""
        if not self.kept:
            return []
        changes = []
        for name, value in self.given.items():
            then = self.kept.get(name)
            if value == then or (name, value) == ("revision", self.kept["commit"]):
                continue
            values = "" if name == "template" else f" ({then}, not {value})"
            changes.append(f"another {name}{values}")
        return changes

    @cached_property
    def loaded(self) -> Loaded:
        name, lent = self.setup.get("model"), self.options.caller.loaded
        if lent and name == lent.name:
            return lent
        if not name:
            raise UserError("No model is chosen. Add --model, such as HuggingFaceTB/SmolLM2-135M.")
        if self.hosted and Path(name).is_dir():
            raise UserError(f"NDIF cannot run the folder {name}. Give --model a Hub id.")
        from knowstream.model import load

        if self.hosted:
            return load.load(name, self.setup["revision"], None, None)
        device, ranks = self.options.device, launched()
        if ranks and device in (None, "cuda"):
            device = load.device_of_rank(ranks[2], device)
        self.setup["precision"] = self.setup["precision"] or load.default_precision(device)
        seed = [self.setup["seed"]] if self.setup.get("untrained") else []
        return load.load(name, self.setup["revision"], device, self.setup["precision"], *seed)

    def weights_changed(self) -> bool:
        return bool(self.kept) and (
            self.folder_changed or self.kept["commit"] != self.loaded.commit
        )

    @cached_property
    def folder_changed(self) -> bool:
        """Whether a local model's files are other than the run's. This does not load them."""
        folder, commit = Path(self.setup.get("model", "")), self.kept.get("commit", "in-memory")
        if not folder.is_dir() or self.options.caller.loaded or commit.startswith("in-memory"):
            return False
        then, commit = self.kept.get("weights"), commit.partition("+")[0]  # adapter+base
        if not then or fingerprint(folder) != commit:
            return fingerprint(folder) != commit
        now = whole_hash(folder, then)
        if now != then and now["hash"] == then["hash"]:  # the files were only copied or touched
            with self.run.editing() as info:
                info["weights"] = now
        return now["hash"] != then["hash"]

    def refuse_other_weights(self, changed: bool) -> None:
        if changed:
            raise UserError(
                f"{self.setup['model']} has changed since {self.run.path} was made from version "
                f"{self.kept['commit']}. Get that back (--revision, for a Hub model), or build the "
                "cases again with --overwrite."
            )

    @cached_property
    def runner(self) -> Runner:
        options, model = self.options, self.loaded.model
        from knowstream.model.estimate import DryRunner
        from knowstream.model.jobs import Runner
        from knowstream.model.remote import Server, resolve_host

        self.refuse_other_weights(self.weights_changed())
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
        return Runner(*about)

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
        known = {**self.setup, "commit": self.loaded.commit, "seed": self.seed}
        return [known[name] for name in SIGNATURE]

    def adopts(self, precision: str) -> bool:
        """Whether work that was stored in this precision is this command's too. A new remote run
        has none of its own yet."""
        self.runner.precision = self.runner.precision or precision
        return self.runner.precision == precision

    def describe(self) -> dict[str, Any]:
        """The head of a new run.json."""
        folder = Path(self.setup["model"])
        local = folder.is_dir() and not self.options.caller.loaded and not self.options.dry_run
        return {
            "format": FORMAT,
            "id": uuid.uuid4().hex,
            **{name: self.setup[name] for name in ("model", *DEFAULTS, "whole_tokens")},
            "commit": self.loaded.commit,
            "precision": self.runner.precision,
            "seed": self.seed,
            "forms": self.forms,
            "fact_forms": self.fact_forms,
            "default_contexts": self.default_contexts,
            "serves_prompts": True,
            "layers": self.loaded.model.layers,
            "heads": self.loaded.model.heads,
            "has_neurons": bool(self.loaded.model.neurons),
            "versions": versions(),
            **({"weights": whole_hash(folder, {})} if local else {}),
        }

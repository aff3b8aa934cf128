"""Submit a job to an NDIF server and collect it, across interruptions and passing faults."""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import click
import httpx
import tenacity
from nnsight import CONFIG
from nnsight.intervention.backends.remote import RemoteBackend, RemoteError

from knowstream.errors import UserError, warn
from knowstream.files.storage import write_json
from knowstream.model.memory import OUT_OF_MEMORY

T = TypeVar("T")

# The seconds to wait before each new try:
BACK_OFF = (1, 2, 4, 8, 16, 32)  # of a request that got no answer
FAULT_PAUSES = (5, 15, 45)  # of a job that a passing fault ended
CAPACITY_PAUSES = (30, 60, 120, 240, 480)  # of a job whose model found no free GPU
LOST_PAUSES = (0, 0)  # of a job that the server has lost
TRIES_UNANSWERED = 3  # a server that has never answered is not waited for any longer
UNKNOWN_JOB_SECONDS = 30  # a job is unknown to the server for a moment after it is submitted
REQUEST_ERRORS = (RemoteError, httpx.HTTPError, ConnectionError)
PASSING = re.compile(
    r"reconnecting|temporarily unavailable|Internal server error|Bad Gateway|Gateway Time|"
    r"Too Many Requests|Service Unavailable|evicted|cancelled or preempted|"
    r"Error (provisioning model|starting model|submitting request)|Critical server error",
    re.IGNORECASE,
)
NO_CAPACITY = re.compile(r"CANT_ACCOMMODATE|Could not accommodate|No GPU nodes available")
CANNOT_START = re.compile(r"Error (provisioning|starting) model")
NOT_HOSTED = re.compile(r"Could not deploy|not (be )?(deployed|hosted|pinned)|hotswap")
TIME_LIMIT = re.compile(r"exceeded the execution timeout of ([\d.]+)s")
KEY_FIX = "Get one at login.ndif.us, then set NDIF_API_KEY or run `nnsight login`."
MODEL_FIX = (
    "`knowstream doctor --remote` lists the models that it hosts. If this one is listed, check "
    "--revision: to NDIF each revision, even `main`, is another model than no --revision."
)


class JobTimedOut(Exception):
    """The server ended the job at its time limit."""


class JobFailed(UserError):
    """The job's own code has raised an error."""

    def __init__(self, host: str, cause: str) -> None:
        super().__init__(
            f"The job failed on {host}: {cause}. `knowstream doctor --remote` checks the set-up."
        )
        self.cause = cause


class JobLost(Exception):
    """The server does not know the job with this id, or no longer has its result."""


def resolve_host(host: str | None) -> str:
    host = (host or CONFIG.API.HOST).rstrip("/")
    if not re.fullmatch(r"https?://[^@?#\s]+", host):
        raise UserError("--host or NDIF_HOST must be a plain URL, such as https://api.ndif.us.")
    return host


def api_key() -> str:
    return (os.environ.get("NDIF_API_KEY") or CONFIG.API.APIKEY or "").strip()


def ask(host: str, path: str) -> Any:
    """One of the server's JSON pages."""
    try:
        reply = httpx.get(host + path, headers={"ndif-api-key": api_key()}, timeout=30)
        return reply.raise_for_status().json()
    except (httpx.HTTPError, ValueError) as error:
        raise UserError(unreachable(host, error)) from error


def hosted_models(host: str) -> list[str]:
    deployments = ask(host, "/status").get("deployments", {}).values()
    return sorted({d["repo_id"] for d in deployments if d.get("deployment_level") != "COLD"})


def unreachable(host: str, error: BaseException) -> str:
    return (
        f"The NDIF server at {host} does not answer ({last_line(error)}). Check --host and the "
        "network, then run the same command again: it goes on where it stopped."
    )


def last_line(error: BaseException) -> str:
    """What went wrong, without the server's traceback and never with the key."""
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    line = lines[0] if isinstance(error, httpx.HTTPError) else lines[-1]
    line = line.removeprefix("Failed to send request: ").partition(" It may be ")[0]
    line = re.sub(r"Please try again later\.|Sorry for the inconvenience\.", "", line).strip()
    return (line.replace(api_key(), "<key>") if api_key() else line)[:300].rstrip(".")


def retrying(
    applies: Callable[[BaseException], bool],
    pauses: Sequence[int],
    tell: Callable[[Any, float], None],
) -> tenacity.Retrying:
    """Tries once more after each of the pauses, as long as it `applies` to the error. `tell` gets
    the error and the pause."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(applies),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, pauses), tenacity.wait_none()),
        stop=tenacity.stop_after_attempt(len(pauses) + 1),
        before_sleep=lambda state: tell(
            state.outcome and state.outcome.exception(), state.upcoming_sleep
        ),
        reraise=True,
    )


def is_lost(error: BaseException) -> bool:
    return isinstance(error, JobLost)


def lacks_capacity(error: BaseException) -> bool:
    return isinstance(error, RemoteError) and bool(NO_CAPACITY.search(last_line(error)))


def is_passing_fault(error: BaseException) -> bool:
    is_passing = isinstance(error, RemoteError) and bool(PASSING.search(last_line(error)))
    return is_passing and not lacks_capacity(error)


def is_unanswered(error: BaseException) -> bool:
    """Whether a request got no answer, or only one that says that the server is busy."""
    cause = error.__cause__ or error
    if isinstance(cause, httpx.HTTPStatusError):
        return cause.response.status_code >= 500 or cause.response.status_code == 429
    return isinstance(error, REQUEST_ERRORS) and not isinstance(cause, RemoteError)


@dataclass
class Server:
    host: str
    model: str
    folder: Path  # where the ids of submitted jobs are kept
    job_seconds: float
    wait_seconds: float

    def __post_init__(self) -> None:
        if not api_key().isascii() or not api_key().isprintable():
            raise UserError(f"The NDIF key holds characters that no key has. {KEY_FIX}")
        CONFIG.API.APIKEY = api_key()
        CONFIG.APP.REMOTE_LOGGING = False
        self.answered = False  # whether the server has ever answered
        self.names: set[str] = set()

    def run(self, name: str, asked: str, submit: Callable[[], str]) -> dict[str, Any]:
        """A job's result. After a failure that may pass, the job is submitted again."""
        self.names.add(name)
        job = partial(self.run_once, name, asked, submit)
        job = partial(retrying(is_lost, LOST_PAUSES, self.tell_of_job), job)
        job = partial(retrying(is_passing_fault, FAULT_PAUSES, self.tell_of_job), job)
        job = partial(retrying(lacks_capacity, self.capacity_pauses(), self.tell_of_job), job)
        try:
            return job()
        except JobLost:
            count = len(LOST_PAUSES) + 1
            raise UserError(f"{self.host} lost {count} jobs in a row. Try again later.") from None
        except RemoteError as error:
            raise self.explain(error) from None

    def run_once(self, name: str, asked: str, submit: Callable[[], str]) -> dict[str, Any]:
        """If an earlier command submitted the same job, that one is collected."""
        path = self.folder / f"{name}.json"
        about = {"host": self.host, "model": self.model, "asked": asked}
        job_id = None
        with suppress(OSError, ValueError, AttributeError):  # with no readable note, it is new
            stored = json.loads(path.read_text())
            job_id = stored.get("id") if about.items() <= stored.items() else None
        if job_id is None:
            job_id = self.request(submit)
            write_json(path, {**about, "id": job_id})
        else:
            click.echo(f"Collecting job {job_id}, which was submitted earlier.", err=True)
        try:
            return self.collect(job_id, path)
        except (RemoteError, JobLost):
            self.forget(name)
            raise

    def tell_of_job(self, error: BaseException, pause: float) -> None:
        if is_lost(error):
            warn(f"the server lost job {error}; submitting it again.")
        elif lacks_capacity(error):
            warn(f"no GPU is free for {self.model}; submitting the job again in {pause:g} s.")
        else:
            warn(f"{last_line(error)}; submitting the job again in {pause:g} s.")

    def capacity_pauses(self) -> list[int]:
        """The pauses of a wait for a free GPU. Together they stay within --wait-seconds."""
        totals = zip(CAPACITY_PAUSES, accumulate(CAPACITY_PAUSES), strict=True)
        return [pause for pause, total in totals if total <= self.wait_seconds]

    def forget(self, name: str) -> None:
        (self.folder / f"{name}.json").unlink(missing_ok=True)

    def close(self) -> None:
        """Forget the jobs of a command that has stored all of its results."""
        for name in self.names:
            self.forget(name)

    def collect(self, job_id: str, path: Path) -> dict[str, Any]:
        """Wait for a job's result."""
        backend = RemoteBackend("", host=self.host, blocking=False, job_id=job_id)
        started = time.monotonic()
        shown = None
        while True:
            backend.status = None
            saved = self.request(lambda: poll(backend))
            waited = time.monotonic() - started
            if saved is not None:
                if "result" not in saved:  # its link has expired
                    raise JobLost(job_id)
                return saved["result"]
            if backend.status is None and (shown or waited > UNKNOWN_JOB_SECONDS):
                raise JobLost(job_id)
            if waited > self.wait_seconds:
                raise UserError(
                    f"Job {job_id} is not done after {waited:.0f} s (--wait-seconds). Run the same "
                    f"command to go on waiting, or delete {path} first to submit it anew."
                )
            if backend.status is not None and backend.status != shown and waited > 5:
                shown = backend.status
                click.echo(f"Job {job_id}: {shown.value.lower()}", err=True)
            time.sleep(min(0.2 + waited / 10, 15))

    def request(self, call: Callable[[], T]) -> T:
        """Ask the server, and again if it does not answer. The caller gets a job's failure."""

        def note(state: tenacity.RetryCallState) -> None:
            error = state.outcome and state.outcome.exception()
            if error and isinstance(error.__cause__ or error, httpx.HTTPStatusError):
                self.answered = True

        def is_hopeless(state: tenacity.RetryCallState) -> bool:
            tries = len(BACK_OFF) + 1 if self.answered else TRIES_UNANSWERED
            return state.attempt_number >= tries

        asking = retrying(is_unanswered, BACK_OFF, self.tell_of_request)
        try:
            result = asking.copy(after=note, stop=is_hopeless)(call)
        except REQUEST_ERRORS as error:
            if is_unanswered(error):
                raise UserError(unreachable(self.host, error)) from None
            if isinstance(error.__cause__ or error, RemoteError):
                raise
            self.answered = True
            raise self.explain(error) from None
        except ValueError as error:
            if "ResponseModel" not in str(error):  # nnsight could not parse the reply
                raise
            raise UserError(
                f"{self.host} does not answer as an NDIF server does. Check --host."
            ) from None
        self.answered = True
        return result

    def tell_of_request(self, error: BaseException, pause: float) -> None:
        if self.answered:
            warn(f"{last_line(error)}; trying again in {pause:g} s.")

    def explain(self, error: BaseException) -> Exception:
        """The server tells its failures apart by their text alone."""
        text = str(error)
        cause = last_line(error)
        if limit := TIME_LIMIT.search(text):
            self.job_seconds = min(self.job_seconds, float(limit[1])) / 2
            return JobTimedOut()
        # A traceback's indented lines quote source code, which can hold any words.
        if OUT_OF_MEMORY.search(re.sub(r"(?m)^ .*", "", text)):
            return MemoryError(cause)
        if "API key" in text:
            fault = f"rejects the key ({cause})" if api_key() else "needs a key"
            return UserError(f"{self.host} {fault}. {KEY_FIX}")
        if re.search(r"version .* is below|architecture on this server|could not be read", text):
            return UserError(
                f"The libraries here do not match those of {self.host} ({cause}). "
                "`knowstream doctor --remote` shows both; install the server's versions."
            )
        if "on the same device" in cause:
            return UserError(
                f"Tensors on two GPUs met on {self.host} ({cause}). The model is not at fault: "
                "ndif 0.1.2 moves whatever a trace reads to its first GPU. docs/models.md says "
                "what to write there, under Several GPUs."
            )
        if NO_CAPACITY.search(cause):
            return UserError(
                f"{self.host} has no capacity for {self.model} now ({cause}). Try again later, "
                f"or choose a --model that is running already: {MODEL_FIX}"
            )
        if CANNOT_START.search(cause):
            return UserError(
                f"{self.host} could not start {self.model} in {len(FAULT_PAUSES) + 1} tries "
                f"({cause}). Try again later, or choose another --model: {MODEL_FIX}"
            )
        if NOT_HOSTED.search(text):
            return UserError(
                f"{self.host} does not host {self.model} ({cause}). Choose another --model: "
                f"{MODEL_FIX}"
            )
        if PASSING.search(cause):
            return UserError(
                f"The job keeps failing on {self.host} ({cause}). Run the same command again "
                "later: it goes on where it stopped."
            )
        return JobFailed(self.host, cause)


def poll(backend: Any) -> dict[str, Any] | None:
    """The job's saved values; None while there are none; empty if their link has expired."""
    try:
        return backend()
    except httpx.HTTPStatusError as error:
        finished = backend.status is not None and backend.status.value == "COMPLETED"
        if finished and error.response.status_code < 500:
            return {}
        raise

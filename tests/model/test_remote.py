"""--remote without NDIF: nnsight's simulation, and faults played by a scripted loopback server."""

import io
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from nnsight import CONFIG
from nnsight.intervention.backends.remote import RemoteBackend
from nnsight.schema.request import RequestModel
from traffic_counter import counting

from helpers import assert_same_results, quick_only, succeed
from knowstream.errors import UserError
from knowstream.model import remote
from knowstream.model.jobs import Runner, Task
from knowstream.model.load import load
from knowstream.model.tokens import Tokens

KEY = "a-secret-key"
RESULT = {"done": [("a", "gold", "")]}
HANG_UP = (None, None)
RECEIVED = (200, {"id": "job", "status": "RECEIVED"})
RUNNING = (200, {"id": "job", "status": "RUNNING"})
UNKNOWN = (404, {})
STEPS = {  # each with the tables that it writes
    "attention-flow": ["attention_flow", "attention_contribution"],
    "attention-flow --flow key>last": ["attention_flow"],
    "saliency": ["saliency"],
    "saliency --method gradient_summed": ["saliency"],
    "saliency --method ablation --limit 2": ["saliency"],
    "knockout --limit 2": ["knockout"],
    "causal-tracing --samples 2 --limit 1 --kind fact": ["causal_tracing"],
    "causal-tracing --samples 2 --limit 1 --kind fact --method attribution": ["causal_tracing"],
    "kape --lowest 0.2": ["kape"],
    "deactivate": ["deactivate"],
    "logit-lens": ["logit_lens"],
    "patching --limit 2": ["patching"],
}
CLIENT_ONLY = (b"chardet", b"duckdb", b"ijson", b"tenacity")
SIMULATED = ("--remote", "--host", "local")


@pytest.mark.parametrize("step", quick_only(["saliency", "kape --lowest 0.2"], STEPS))
def test_each_script_in_nnsights_simulation(run, tmp_path, no_figures, monkeypatch, step):
    sent, serialize = [], RequestModel.serialize

    def noted(*arguments, **named):
        sent.append(serialize(*arguments, **named))
        return sent[-1]

    monkeypatch.setattr(RequestModel, "serialize", noted)
    if step == "deactivate":
        succeed("kape", "--run", run, "--lowest", 0.2)
    there = shutil.copytree(run, tmp_path / "there")
    succeed(*step.split(), "--run", there, *SIMULATED)
    succeed(*step.split(), "--run", run)
    assert_same_results(there, run, STEPS[step])
    # The simulation has every library that is installed here, and a server need not.
    assert all(b"torch" in job for job in sent) and sent
    assert not [name for name in CLIENT_ONLY for job in sent if name in job]


@pytest.mark.parametrize("family", quick_only([], ["llama-2", "gemma-2"], ["gemma-2"]))
def test_all_in_nnsights_simulation(model_of, family, tmp_path, no_figures):
    start = ("all", "--model", model_of(family), "--dataset", "sample", "--limit", 3)
    start += ("--max-new-tokens", 3, "--with", "kape --lowest 0.2")
    start += ("--with", "causal-tracing --samples 2 --limit 1")
    succeed(*start, "--run", tmp_path / "there", *SIMULATED)
    succeed(*start, "--run", tmp_path / "here")
    assert_same_results(tmp_path / "there", tmp_path / "here")


OUT_OF_MEMORY = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
    RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be reported later."),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    RuntimeError("CUDA driver error: CUDA_ERROR_OUT_OF_MEMORY"),
    RuntimeError("cudaErrorMemoryAllocation"),
    RuntimeError("miopenStatusAllocFailed"),
    RuntimeError("Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)"),
    RuntimeError("MPS backend out of memory (MPS allocated: 17.4 GB, max allowed: 18.1 GB)."),
    RuntimeError("Invalid buffer size: 36.00 GB"),
    RuntimeError("Error: command buffer exited with error status. Insufficient Memory"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes."),
    RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
    RuntimeError("Failed to allocate 1073741824 bytes"),
    RuntimeError("std::bad_alloc"),
    RuntimeError("bad allocation"),
    OSError(12, "Cannot allocate memory"),
    OSError("[WinError 1455] The paging file is too small for this operation to complete"),
    MemoryError(),
]
OTHER_ERRORS = [
    RuntimeError("CUDA error: an illegal memory access was encountered"),
    RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`"),
    RuntimeError("more than one element of the written-to tensor refers to one memory location"),
    IndexError("index 9 is out of bounds for dimension 0 with size 4"),
    KeyError("memory"),
]


def batch_sizes(model, room, error):
    """The batches in which five cases are measured, if one of more than `room` raises `error`."""

    def measure(model, cases, cells):
        if len(cases) > room:
            raise error
        return [{"batch": len(cases)}]

    runner = Runner(load(str(model), None, "cpu", "float32").model, 512, None)
    items = [(Tokens((str(n), "gold", ""), [5] * 64), []) for n in range(5)]
    return [row["batch"] for _, rows in runner.map(Task("test", measure), items) for row in rows]


@pytest.mark.parametrize("error", OUT_OF_MEMORY, ids=repr)
def test_each_form_of_running_out_of_memory_halves_the_batch(model, error):
    assert batch_sizes(model, 2, error) == [2, 2, 1]


@pytest.mark.parametrize("error", OTHER_ERRORS, ids=repr)
def test_another_error_does_not_halve_the_batch(model, error):
    with pytest.raises(type(error)):
        batch_sizes(model, 2, error)


def test_one_case_that_does_not_fit_in_memory_is_an_error(model):
    with pytest.raises(UserError, match="out of memory even on one case"):
        batch_sizes(model, 0, OUT_OF_MEMORY[0])


class Scripted(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.asked.append(self.path)
        status, body = self.server.replies.pop(0)
        if status is not None:
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


class Stage:
    """A server that gives the replies in order, and a client that has a job for it."""

    def __init__(self, folder):
        self.http = ThreadingHTTPServer(("127.0.0.1", 0), Scripted)
        self.http.asked, self.folder, self.pauses = [], folder, []
        self.host = f"http://127.0.0.1:{self.http.server_port}"
        saved = io.BytesIO()
        torch.save({"result": RESULT}, saved)
        link = {"id": "job", "status": "COMPLETED", "data": f"{self.host}/result"}
        self.finish = [(200, link), (200, saved.getvalue())]

    def play(self, *replies, asked="this", wait=60):
        self.http.replies = list(replies)
        backend = RemoteBackend("", host=self.host, blocking=False)
        server = remote.Server(self.host, "org/model", self.folder, 60, wait)
        return server.run("step", asked, lambda: backend._post(RequestModel(model_key=""), b"").id)

    def submissions(self):
        return self.http.asked.count("/request")


@pytest.fixture
def stage(tmp_path, monkeypatch):
    stage = Stage(tmp_path)
    monkeypatch.setenv("NDIF_API_KEY", KEY)
    monkeypatch.setattr(CONFIG.API, "APIKEY", KEY)
    monkeypatch.setattr(CONFIG.API, "COMPRESS", False)
    monkeypatch.setattr(remote.time, "sleep", stage.pauses.append)
    threading.Thread(target=stage.http.serve_forever, args=[0.01]).start()
    yield stage
    stage.http.shutdown()
    stage.http.server_close()


def failed(description):
    return 200, {"id": "job", "status": "ERROR", "description": description}


def test_passing_faults_are_retried_with_back_off(stage):
    busy = (503, {"detail": "The compute backend is reconnecting."})
    assert stage.play(busy, busy, (429, {}), RECEIVED, HANG_UP, (502, {}), *stage.finish) == RESULT
    assert stage.pauses == [1, 2, 4, 1, 2]


SORRY = " Please try again later. Sorry for the inconvenience."
PREEMPTED = failed("Your job was cancelled or preempted by the server.")
NOT_STARTED = failed("Error starting model." + SORRY)
FULL = failed("Could not deploy this model. CANT_ACCOMMODATE: placed 0 of 1 new replicas.")


@pytest.mark.parametrize(
    "fault",
    [
        PREEMPTED,
        NOT_STARTED,
        failed("Error provisioning model." + SORRY),
        failed("Error submitting request to model deployment." + SORRY),
        failed("Critical server error occurred." + SORRY),
        failed("Replica was evicted while processing your request." + SORRY),
    ],
)
def test_a_job_that_a_passing_fault_ends_is_submitted_again(stage, fault):
    assert stage.play(*[RECEIVED, fault] * 3, RECEIVED, *stage.finish) == RESULT
    assert stage.pauses == [5, 15, 45] and stage.submissions() == 4


@pytest.mark.parametrize(
    "refusal",
    [
        FULL,
        failed("Could not deploy this model. No GPU nodes available."),
        failed("Could not deploy this model. Could not accommodate any replicas at this time."),
    ],
)
def test_a_job_waits_for_capacity(stage, refusal, capsys):
    replies = [*[RECEIVED, refusal] * 4, RECEIVED, NOT_STARTED, RECEIVED, *stage.finish]
    assert stage.play(*replies, wait=7200) == RESULT
    assert stage.pauses == [30, 60, 120, 240, 5]
    assert "no GPU is free for org/model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "wait", "pauses", "said"),
    [
        (FULL, 7200, [30, 60, 120, 240, 480], "no capacity for org/model .* Try again later"),
        (FULL, 100, [30, 60], "no capacity .* --revision"),
        (NOT_STARTED, 7200, [5, 15, 45], "could not start org/model in 4 tries .* --revision"),
        (PREEMPTED, 7200, [5, 15, 45], "keeps failing .*preempted.* again later"),
    ],
)
def test_a_fault_that_does_not_pass_ends_in_an_error(stage, fault, wait, pauses, said):
    with pytest.raises(UserError, match=said) as error:
        stage.play(*[RECEIVED, fault] * 10, wait=wait)
    assert "does not host" not in error.value.message and "Sorry" not in error.value.message
    assert stage.pauses == pauses and not (stage.folder / "step.json").exists()


@pytest.mark.parametrize("error", OUT_OF_MEMORY, ids=repr)
def test_running_out_of_memory_on_the_server_is_a_memory_error(stage, error):
    with pytest.raises(MemoryError):
        stage.play(RECEIVED, failed(f"Traceback:\n  File x\n{type(error).__name__}: {error}"))


def test_after_a_lost_connection_the_same_job_is_collected(stage):
    with pytest.raises(UserError, match="run the same command again"):
        stage.play(RECEIVED, RUNNING, *[HANG_UP] * 7)
    assert stage.play(*stage.finish) == RESULT and stage.submissions() == 1
    assert KEY not in (stage.folder / "step.json").read_text()


def test_a_stored_job_that_asked_something_else_is_not_taken(stage):
    with pytest.raises(UserError, match="--wait-seconds"):
        stage.play(RECEIVED, RUNNING, wait=0)
    assert stage.play(RECEIVED, *stage.finish, asked="that") == RESULT
    assert stage.submissions() == 2


def test_a_result_whose_link_has_expired_is_computed_again(stage):
    assert stage.play(RECEIVED, stage.finish[0], (403, {}), RECEIVED, *stage.finish) == RESULT


def test_a_job_that_keeps_vanishing_is_given_up(stage, monkeypatch):
    monkeypatch.setattr(remote, "UNKNOWN_JOB_SECONDS", 0)
    with pytest.raises(UserError, match="lost 3 jobs in a row"):
        stage.play(*[RECEIVED, UNKNOWN] * 3)


@pytest.mark.parametrize(
    ("replies", "said"),
    [
        ([(401, {"detail": f"Invalid API key format: {KEY}"})], "set NDIF_API_KEY"),
        (
            [(400, {"detail": "Client nnsight version 0.8.1 is below the minimum 0.9"})],
            "install the server's versions",
        ),
        (
            [RECEIVED, failed("The model architecture on this server doesn't match yours.")],
            "install the server's versions",
        ),
        ([RECEIVED, failed("Could not deploy this model.")], "does not host org/model"),
        ([RECEIVED, failed("Could not deploy this model. Not found.")], "--revision: .* `main`"),
        ([RECEIVED, failed("Request cancelled by operator.")], "cancelled by operator"),
        ([RECEIVED, failed("Traceback:\n    note('out of memory')\nKeyError: 3")], "KeyError"),
        ([RECEIVED, failed("Traceback:\n  File x\nKeyError: 3")], "failed on http"),
        ([(200, b"<html>A web page</html>")], "Check --host"),
    ],
)
def test_a_failure_is_one_line_with_the_fix(stage, replies, said):
    with pytest.raises(UserError, match=said) as error:
        stage.play(*replies)
    assert not any(part in error.value.message for part in (KEY, "\n", "Traceback"))
    assert not stage.pauses and not (stage.folder / "step.json").exists()


def test_a_server_that_is_down_is_reported_soon(stage):
    with socket.socket() as closed:  # bound, but not listening
        closed.bind(("127.0.0.1", 0))
        stage.host = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(UserError, match=r"does not answer .* Check --host"):
            stage.play()
    assert sum(stage.pauses) < 5


def test_a_device_fault_on_the_server_is_not_blamed_on_the_model(tmp_path):
    fault = "Traceback\nRuntimeError: Expected all tensors to be on the same device, but found two"
    said = str(remote.Server("https://ndif.test", "a/b", tmp_path, 1, 1).explain(Exception(fault)))
    assert "not at fault" in said and "Several GPUs" in said


def test_reaching_a_layers_attention_takes_six_round_trips(model_of):
    """One for the module's source, three for its attention function's, and two for the read."""
    model, trips = load(model_of("llama-3"), None, "cpu", "float32").model, []
    for layers in (1, 2):
        with counting() as traffic, model.net.trace(input_ids=torch.tensor([[5, 6, 7]])):
            for layer in range(layers):
                model.attention(layer)
        trips.append(traffic.round_trips)
    assert trips[1] - trips[0] == 6

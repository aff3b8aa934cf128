"""Run a command in a process of its own, and strike it at a chosen point of its work."""

import errno
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

import uncompared
from helpers import without_figures
from knowstream.model import jobs, measure
from knowstream.model.traced import Model
from knowstream.run import sums
from knowstream.tools.command import main

# Children are forked from one process that has imported everything, so they start at once.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["knowstream.tools.command", "knowstream.model.jobs", "knowstream.model.load", "pytest"]
)


@contextmanager
def watched(event=lambda: None, finished=lambda keys: None):
    """Every batch is a job. `event` is called before each pass and each file that is put in place,
    and `finished` with each job's cases."""

    def before(function):
        return lambda *arguments, **options: (event(), function(*arguments, **options))[1]

    def accept(self, task, result, accept=jobs.Runner.accept):
        finished([(task.name, *key) for key in result.get("done", [])])
        return accept(self, task, result)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(jobs, "LOCAL_JOB_SECONDS", 0))
        # A child has no fixtures. Without this it would make more passes than its parent counted.
        stack.enter_context(mock.patch.object(measure, "compare", uncompared.compare))
        stack.enter_context(mock.patch.object(sums, "WORK_PER_SAVE", 0))
        stack.enter_context(mock.patch.object(jobs.Runner, "accept", accept))
        stack.enter_context(mock.patch.object(Model, "trace", before(Model.trace)))
        stack.enter_context(mock.patch.object(os, "replace", before(os.replace)))
        stack.enter_context(without_figures())
        yield


def child(arguments, fault, at, delay, log):
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    events = iter(range(10**9))

    def event():
        if next(events) != at:
            return
        if fault == "full":  # from here on, the system refuses to write more than a few bytes
            resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))
        elif delay:
            threading.Timer(delay, os.kill, [os.getpid(), fault]).start()
        else:
            os.kill(os.getpid(), fault)

    with open(log.fileno(), "w", closefd=False) as said:
        sys.stdout = sys.stderr = said
        with watched(event, lambda keys: print("FINISHED", len(keys), file=said, flush=True)):
            main([str(argument) for argument in arguments], standalone_mode=fault != signal.SIGKILL)
        time.sleep(60)  # only one that is about to be killed gets here


def strike(arguments, fault, at, delay=0.0):
    """The exit code, the output and the sizes of the jobs that had ended, of a command that meets
    `fault`, a signal or "full", `delay` seconds after its event number `at`."""
    ours, theirs = PROCESSES.Pipe(duplex=False)
    process = PROCESSES.Process(target=child, args=(arguments, fault, at, delay, theirs))
    process.start()
    theirs.close()
    with open(ours.fileno(), closefd=False) as said:
        output = said.read()
    process.join()
    sizes = [int(part.split()[0]) for part in output.split("FINISHED ")[1:]]
    return process.exitcode, output, sizes


TOO_LARGE = os.strerror(errno.EFBIG)

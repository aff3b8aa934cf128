"""Start NDIF's sandbox runners by forking, so that no job waits for torch to be imported.

Each job still gets a new process, which runs NDIF's own code with the environment that NDIF gives
it. Run as a program, this file is their parent: it reads commands, and prints the ids of processes.
"""

import json
import os
import runpy
import signal
import subprocess
import sys
import threading

import psutil


class Runner(psutil.Process):
    """Has the methods of `subprocess.Popen` that NDIF calls."""

    def poll(self):
        return None if self.is_running() else 0


class Forker:
    """Takes the place of the `subprocess` module in NDIF's `host`."""

    DEVNULL = subprocess.DEVNULL
    TimeoutExpired = psutil.TimeoutExpired

    def __init__(self):
        self.parent, self.lock = None, threading.Lock()

    def Popen(self, argv, env, **streams):
        python, _, *module_and_arguments = argv
        with self.lock:
            self.parent = self.parent or subprocess.Popen(
                # -P keeps this folder off the import path, unless NDIF's environment names it.
                [python, "-P", __file__],
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            print(json.dumps(module_and_arguments), file=self.parent.stdin, flush=True)
            return Runner(int(self.parent.stdout.readline()))


def serve():
    import ndif.services.ray.sandbox.nns  # noqa: F401
    import nnsight.modeling.transformers  # noqa: F401
    import transformers.modeling_utils
    import transformers.pipelines  # noqa: F401

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel clears away runners that have ended
    for line in sys.stdin:
        if child := os.fork():
            print(child, flush=True)
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for stream in (sys.stdin, sys.stdout):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream.fileno())
        sys.argv = json.loads(line)
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        return


if __name__ == "__main__":
    serve()

"""Stand-ins with which a test stays on the fast way. `compare` travels to the server."""


def compare(fast, proof, method):
    return None


def fail(runner, task, items, reason):
    raise AssertionError(f"{task.name} has left the fast way. {reason}")

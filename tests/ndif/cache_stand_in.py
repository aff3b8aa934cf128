"""What a block gets in place of a KV cache. Both the model's host and the sandbox import this."""

# The caches of the job that is running, by their ids. In the sandbox this stays empty.
KEPT: dict[int, object] = {}


def cache_or_stand_in(number: int) -> object:
    """Unpickling calls this, so the host gets its cache back and the sandbox gets a stand-in."""
    return KEPT[number] if number in KEPT else CacheStandIn(number)


class CacheStandIn:
    """A block can hand it back to the model, but cannot look into it."""

    def __init__(self, number: int):
        self._number = number

    def __reduce__(self):
        return cache_or_stand_in, (self._number,)

    def __getattr__(self, name: str):
        if name.startswith("__"):  # Python itself asks for such names, and expects this error.
            raise AttributeError(name)
        raise RuntimeError(f"The KV cache stays on the host, so a block cannot read its `{name}`.")

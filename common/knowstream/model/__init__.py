"""Loading a model, reaching its parts, and running a measurement here or on NDIF.

`traced`, `batch`, `attention`, `tokens`, `flows`, `generate` and `check` travel to the server with
remote jobs. They hold plain classes, read no weights and import nothing that a server lacks;
docs/remote.md gives the rules.
"""

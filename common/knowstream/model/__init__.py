"""Loading a model, reaching its parts, and running a measurement here or on NDIF.

A module that travels to the server with remote jobs says so in its first lines. It holds plain
classes, reads no weights and imports nothing that a server lacks; docs/models.md gives the rules.
"""

"""The messages of the `rollbook.v1` protocol, generated from protos/rollbook/v1."""

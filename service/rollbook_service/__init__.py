"""The Rollbook service and command line.

Its interface is gRPC, HTTP and the `rollbook` command. No module here is public. pyproject.toml gives the order of
the packages, and the parts of the client that they may import.
"""

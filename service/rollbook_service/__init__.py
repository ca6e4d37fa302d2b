"""The Rollbook service and command line.

Its interface is gRPC, HTTP and the `rollbook` command. No module here is public.
"""

"""Takes files and media from a loop's thread, and sends them in chunks between its steps."""

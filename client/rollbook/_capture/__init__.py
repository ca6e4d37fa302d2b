"""The recorders, and the buffer into which they copy each call on the training thread."""

"""Batches on disk, as locked folders of segments. The spool and the journal are both such logs."""

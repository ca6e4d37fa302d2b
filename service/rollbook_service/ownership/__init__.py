"""Decides from the files of a store whether it takes a writer, and which journal that writer belongs to.

Each row is stored once among replicas for the following reasons. A journal takes each of a writer's batch numbers
once. So it is enough that a writer has one owner at a time, and that a new owner starts from all that the last took.

1. An id ends once. A journal's id is live, and then released or abandoned for good. A replica releases it only when
   its calls have ended and its journal is empty, so the store's record of each of its writers is then final. It notes
   the release on its own disk first, and never takes a batch under that id again. A replica that was abandoned while
   it ran checks before each flush, and exits. Only a flush that was already under way could double rows.
2. A new writer picks its first owner. Any replica may answer its first `Hello` with its own id, and writes nothing
   until a batch follows. The writer keeps one id before it sends a batch, and presents it from then on, so a `Welcome`
   that was lost leaves no trace. This takes no request to the bucket, so new runs can start during an outage.
3. A spool holds that id before it holds a batch, or before its first batch is sent. A `rollbook sync` that forwards a
   live writer's spool without an id creates the id's file, empty. Only one of the two can create it. A writer that
   comes second, or whose spool's file system has no hard links, goes by rule 4.
4. Every other owner is elected, as `election.py` describes. That covers the heir to a journal that has ended, and the
   first owner for an offline spool or a client that keeps no id. There is one election for each writer and former
   owner, and its result never changes. Any id that a writer ever had thus leads to the same live owner. While the
   bucket is away, nobody is elected and those writers wait.
5. A forwarder keeps nothing. Acknowledgements come from the owner, and a server refuses a forwarded call that was
   meant for another journal. Stale knowledge, or a proxy between two replicas, can therefore only make a call fail.
"""

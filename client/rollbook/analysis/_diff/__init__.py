"""`diff`: where two runs part.

`streams.py` pairs their streams. `search.py` goes through each pair a `window.py` of episodes at a time, in which
`join.py` matches the rows, `values.py` compares them, and `timeline.py` says which came first.
"""

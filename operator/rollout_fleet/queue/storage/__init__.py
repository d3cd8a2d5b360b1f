"""The values of a queue's rows: how they become bytes, and where those are kept.

A write encodes each column (`columns`, `arrays`, `values`) and packs the bytes into `chunks`, which one of
the `stores` keeps. The index is given `pieces`, which say where in a chunk each row's value is. Nothing here
reads the index.
"""

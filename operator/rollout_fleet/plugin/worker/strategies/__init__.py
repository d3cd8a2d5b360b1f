"""The ways to write a version into a rank: one module for each `ApplyMethod`.

They are `reload`, `in_place`, `adapter` and `transfer`, and `rewrite` reloads an engine that has a live map.
`jobs`, `edits`, `tile_edits`, `batches`, `writes` and `devices` do the work of `in_place`. `buffers` and
`received_tensors` check a transfer. A method that writes returns the mismatch that it finds afterwards, or
None if all is proven.
"""

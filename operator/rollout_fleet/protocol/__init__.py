"""The messages, paths and headers between the parts. Nothing here does I/O.

Agents keep running through an upgrade, and trainers keep the package that they installed. So a reader
ignores fields that it does not know, a new field has a default, and no name on the wire ever changes.
"""

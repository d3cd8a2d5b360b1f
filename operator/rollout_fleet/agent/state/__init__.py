"""A replica's life as pure code: no file here does I/O or reads the time.

`machine` is the state machine, and `staging_record` is the part of its state that staging fills in. `plan`
derives from a state what the agent does next, and `status` derives what others see.
"""

"""The trainer's side of publishing: reading weights out of torch modules, on one rank or on many."""

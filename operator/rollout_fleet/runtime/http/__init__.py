"""The HTTP code that several parts share: errors, the data path, feeds, metrics and a server's drain."""

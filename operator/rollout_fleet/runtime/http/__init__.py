"""The aiohttp code that several parts share: errors and bodies, relaying, the status feed, and metrics."""

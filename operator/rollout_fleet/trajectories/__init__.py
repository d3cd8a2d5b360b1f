"""The public types in which samples reach a trainer. Both the client and the queue build them."""

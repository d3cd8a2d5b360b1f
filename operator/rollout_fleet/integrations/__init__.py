"""Ray, TransferQueue and TorchRL. Each is an extra, and nothing else in the package imports them."""

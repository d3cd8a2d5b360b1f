"""The weight store, on a disk or in a bucket: where versions lie in it, writing them, and deleting them."""

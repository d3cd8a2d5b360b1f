"""The ways by which weights reach a replica other than the store: a peer, an upload, or a direct transfer."""

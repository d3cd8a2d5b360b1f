"""The agent's HTTP face: the path of a request to the engine, and the routes that control and watch it."""

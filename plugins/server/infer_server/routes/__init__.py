"""One file for each route, or group of them: the shape of its requests, and that of its answers."""

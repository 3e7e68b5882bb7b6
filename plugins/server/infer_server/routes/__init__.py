"""One file for each route, or group of them: the form of its requests, and that of its responses."""

"""A compiled graph on its devices: the buffers, and the recorded launches that each step replays."""

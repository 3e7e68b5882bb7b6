"""Images: opening them, running them through a model's tower, and placing the results in a prompt."""

"""Fits a model to its devices: what goes where, and how much context is then left."""

"""The models on this machine: those in Hugging Face's cache, the user's short names, and those of plugins' stores.

Nothing heavy is imported until a model's headers are read, since every command line that names a model comes here.
"""

from infer.defaults import Defaults
from infer.library.library import Library
from infer.model_stores import LibraryModel, ModelStore, PullProgress, UnknownModel, find_among

__all__ = ["Defaults", "Library", "LibraryModel", "ModelStore", "PullProgress", "UnknownModel", "find_among"]

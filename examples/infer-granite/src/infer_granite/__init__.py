"""IBM's Granite architecture for infer."""

from infer import hookimpl

INFER_API = 1


@hookimpl
def infer_architectures() -> list[object]:
    from infer_granite.model import GRANITE

    return [GRANITE]

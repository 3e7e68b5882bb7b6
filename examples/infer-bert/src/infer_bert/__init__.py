"""BERT sentence encoders for infer."""

from infer import hookimpl

INFER_API = 1


@hookimpl
def infer_architectures() -> list[object]:
    from infer_bert.model import BERT

    return [BERT]

from infer import hookimpl

INFER_API = 1


@hookimpl
def infer_formats() -> list[object]:
    from infer_q6_32.format import Q6_32

    return [Q6_32()]

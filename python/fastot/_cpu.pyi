from typing import Any

isa: str
supported_isas: list[str]

def threads() -> int: ...
def align(
    shape: tuple[int, ...], first: Any, second: Any, overlaps: Any, rotations: Any
) -> None: ...

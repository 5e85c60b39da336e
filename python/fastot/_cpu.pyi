from typing import Any

isa: str
supported_isas: list[str]

def threads() -> int: ...
def draw(points: Any, labels: Any, means: Any, scales: Any) -> None: ...
def align(
    shape: tuple[int, ...], first: Any, second: Any, overlaps: Any, rotations: Any
) -> None: ...

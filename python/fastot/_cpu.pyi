from typing import Any

isa: str
most_drawn_dimensions: int
supported_isas: list[str]

def threads() -> int: ...
def draw(points: Any, labels: Any, means: Any, roots: Any) -> None: ...
def align(
    shape: tuple[int, ...], first: Any, second: Any, overlaps: Any, rotations: Any
) -> None: ...

from typing import Any, NamedTuple


class Problems(NamedTuple):
    cost: Any
    queue: Any
    column_mask: Any
    init: Any

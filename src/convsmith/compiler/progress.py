"""Progress on standard error, for work that takes over a second."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(text: str, total: int, items: Iterable[Any] | None = None) -> Any:
    layout, interval = f"convsmith: {text} |{{bar}}| {{elapsed}}", 0.2 if sys.stderr.isatty() else 5
    return tqdm(
        items, total=total, delay=1 if total > 1 else 60, leave=False, bar_format=layout, mininterval=interval
    )

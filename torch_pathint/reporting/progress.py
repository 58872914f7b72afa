"""The progress bar of a long job."""

from collections.abc import Collection
from typing import Any

from tqdm.auto import tqdm


def progress_bar(items: Collection[Any] | None, label: str, show: bool | None, **rest: Any) -> Any:
    """With `show=None` the bar appears on a terminal only, once the loop has taken two seconds."""
    return tqdm(
        items,
        desc=label,
        leave=False,
        delay=2 if show is None else 0,
        disable=None if show is None else not show,
        **rest,
    )

"""The progress bar of a long job."""

from tqdm.auto import tqdm


def progress_bar(total: int, label: str, show: bool | None) -> tqdm:
    """With `show=None` the bar appears on a terminal only, once the job has taken two seconds."""
    return tqdm(
        total=total,
        desc=label,
        unit="step",
        leave=False,
        delay=2 if show is None else 0,
        disable=None if show is None else not show,
    )

"""Finds event files, and names their scalars by the subfolder that they are in."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

Folder = tuple[str, ...]  # the names that lead to it from the folder that the user gave


def event_files(root: Path, on_error: Callable[[OSError], object]) -> Iterator[tuple[Folder, Path]]:
    """Each event file in and below `root`. Links are followed last, and only to folders that were not seen yet."""
    seen, tops = set[str](), [str(root)]
    for top in tops:
        for folder, subfolders, names in os.walk(top, onerror=on_error):
            if (real := os.path.realpath(folder)) in seen:
                subfolders.clear()
                continue
            seen.add(real)
            subfolders.sort()
            tops += filter(os.path.islink, (os.path.join(folder, name) for name in subfolders))
            for name in sorted(name for name in names if "tfevents" in name):
                yield Path(folder).relative_to(root).parts, Path(folder, name)


def metric_name(folder: Folder, tag: str) -> str:
    """`folder/tag`, or `tag/key` for the subfolder in which `add_scalars` writes one key."""
    for depth in range(len(folder)):
        if key := scalars_key(folder[depth:], tag):
            return "/".join((*folder[:depth], tag, key))
    return "/".join((*folder, tag))


def scalars_key(folder: Folder, tag: str) -> str | None:
    """The key for which `add_scalars(tag, ...)` would make this subfolder: in tensorboardX, or in PyTorch."""
    path, starts = "/".join(folder), (f"{tag}/", f"{tag.replace('/', '_')}_")
    return next((path.removeprefix(start) for start in starts if path.startswith(start)), None)

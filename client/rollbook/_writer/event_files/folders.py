"""Finds event files, and names their values by the subfolder that they are in."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

Folder = tuple[str, ...]  # the names that lead to it from the folder that the user gave

OF_HPARAMS = re.compile(r"\d{10}\.\d+")  # `add_hparams` names its subfolder by the time
_EVENT_FILE = re.compile(r"(?!\._).*\btfevents\b(?!.*\.profile-empty$)", re.DOTALL)  # macOS adds `._` files to copies


def event_files(root: Path, on_error: Callable[[OSError], object]) -> Iterator[tuple[Folder, Path]]:
    """Each event file in and below `root`, once. Links are followed last, and only to what was not seen yet."""
    seen, tops, links = set[str](), [str(root)], list[Path]()
    for top in tops:
        for folder, subfolders, names in os.walk(top, onerror=on_error):
            if (real := os.path.realpath(folder)) in seen:
                subfolders.clear()
                continue
            seen.add(real)
            subfolders.sort()
            tops += filter(os.path.islink, (os.path.join(folder, name) for name in subfolders))
            for name in sorted(filter(_EVENT_FILE.match, names)):
                if (path := Path(folder, name)).is_symlink():
                    links.append(path)
                else:
                    seen.add(os.path.join(real, name))
                    yield path.parent.relative_to(root).parts, path
    for path in links:
        if (real := os.path.realpath(path)) not in seen:
            seen.add(real)
            yield path.parent.relative_to(root).parts, path


def metric_name(folder: Folder, tag: str) -> str:
    """`folder/tag`, or `tag/key` for the subfolder in which `add_scalars` writes one key."""
    folder = tuple("hparams" if OF_HPARAMS.fullmatch(name) else name for name in folder)
    for depth in range(len(folder)):
        if key := scalars_key(folder[depth:], tag):
            return "/".join((*folder[:depth], tag, key))
    return "/".join((*folder, tag))


def scalars_key(folder: Folder, tag: str) -> str | None:
    """The key for which `add_scalars(tag, ...)` would make this subfolder: in tensorboardX, or in PyTorch."""
    path, starts = "/".join(folder), (f"{tag}/", f"{tag.replace('/', '_')}_")
    return next((path.removeprefix(start) for start in starts if path.startswith(start)), None)

"""Find the way through the folders that DeepSpeed saves: a root, its tags, and each rank's files."""

import re
from collections.abc import Sequence
from pathlib import Path

from accuracy_kit import text
from accuracy_kit.errors import RecordError

_TRACKER = "latest"
_SCRIPTS = ("zero_to_fp32.py", "zero_to_torch.py")
_MODEL = re.compile(r"(?:zero_pp_rank_(\d{1,9})_)?mp_rank_00_model_states\.pt")
_OPTIMIZER = re.compile(r"(?:bf16_)?zero_pp_rank_(\d{1,9})_mp_rank_00_optim_states\.pt")
_ANY_STATES = re.compile(r"((bf16_)?zero_pp_rank|mp_rank|layer|expp_rank)_\d.*(model|optim)_states\.pt")
_OF_TRAINER = re.compile(r"scheduler\.pt|rng_state(_\d+)?\.pth")
_UNREADABLE = {"offloaded_tensors": "keeps tensors that were offloaded to NVMe", "zero": "is a universal checkpoint"}


def is_tag(folder: Path) -> bool:
    return any(_ANY_STATES.fullmatch(file.name) for file in folder.glob("*_states.pt"))


def is_bookkeeping(file: Path) -> bool:
    """Hugging Face's Trainer puts these into the root. They are not the weights."""
    return bool(_OF_TRAINER.fullmatch(file.name))


def is_root(folder: Path) -> bool:
    """Other tools have a file `latest` too, and any folder may have a tag somewhere among other things."""
    is_marked = any((folder / name).is_file() for name in (_TRACKER, *_SCRIPTS))
    children = [path for path in folder.iterdir() if is_marked or not path.name.startswith(".")]
    return bool(children) and (any if is_marked else all)(path.is_dir() and is_tag(path) for path in children)


def latest_in(root: Path) -> tuple[Path, str]:
    """Return the tag that `latest` names, or else the only one, and why."""
    tracker, tags = root / _TRACKER, sorted(path for path in root.iterdir() if path.is_dir() and is_tag(path))
    if tracker.is_file():
        content = "".join(text.prefixed_lines(tracker)).strip()
        if content not in (tag.name for tag in tags):
            raise RecordError(
                f"{tracker} names {content!r:.60}, which is no saved tag there. Copy it, or name a tag's folder, "
                f"such as {tags[0]}."
            )
        return root / content, f"as {_TRACKER} says"
    if len(tags) > 1:
        raise RecordError(f"{root} holds {len(tags)} tags and no file {_TRACKER}. Name one, such as {tags[-1]}.")
    return tags[0], "as the only tag"


def files_of(tag: Path) -> list[Path]:
    """Return the models' files and then the optimizers', each in the order of the ranks."""
    files = sorted(file for file in tag.glob("*_states.pt") if _ANY_STATES.fullmatch(file.name))
    models, optimizers = models_and_optimizers(files)
    known = models + optimizers
    problems = [problem for name, problem in _UNREADABLE.items() if (tag / name).is_dir() and len(files) > 1]
    problems += [
        f"has {file.name}, so it was saved with tensor, pipeline or expert parallelism"
        for file in files
        if file not in known
    ]
    if problems:
        raise RecordError(
            f"{tag} {problems[0]}, and its whole tensors cannot be put together. Compare its files one by one, or "
            "save the gathered weights."
        )
    if not models:
        raise RecordError(f"{tag} has no model_states.pt, so its saving did not finish. Save or copy it again.")
    return known


def models_and_optimizers(files: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    return _by_rank(_MODEL, files), _by_rank(_OPTIMIZER, files)


def _by_rank(pattern: re.Pattern[str], files: Sequence[Path]) -> list[Path]:
    found = sorted((int(match[1] or 0), file) for file in files if (match := pattern.fullmatch(file.name)))
    for due, (rank, file) in enumerate(found):
        if rank != due:
            problem = f"lacks the file of rank {due} beside" if rank > due else "has two files for the rank of"
            raise RecordError(f"{file.parent} {problem} {file.name}. Copy all the files of one save, and no others.")
    return [file for _, file in found]

"""A Hugging Face name in the forms that people paste, and the files that it means."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from cuqmv._checkpoints.files import CheckpointError, quoted

_SITE = re.compile(r"hf://(models/)?|(https?://)?(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)
_REPOSITORY = r"(?P<repository>\w[\w.-]*/\w[\w.-]*?)(?:\.git)?"
_REVISION = r"(?P<revision>refs/pr/\d+|[^/:]+)"
_PAGE = re.compile(
    rf"{_REPOSITORY}/(?:tree|blob|resolve|raw|commit)/{_REVISION}(?:/(?P<path>.+))?", re.ASCII
)
_NAME = re.compile(rf"{_REPOSITORY}(?:@{_REVISION})?(?:/(?P<path>.+)|:(?P<tag>[^@]+))?", re.ASCII)
_FILE_ENDINGS = ".gguf", ".safetensors", ".json"
_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.\w+$)")
_COMPANION = re.compile(r"mmproj|^(mtp|eagle3|dflash|dspark)-|^imatrix|\.imatrix\.gguf$", re.I)
_SMALL = ".json", ".jinja", ".txt", ".model", ".tiktoken"
_USUAL_TAGS = "Q4_K_M", "Q8_0"  # llama.cpp prefers these too.


class Name(NamedTuple):
    repository: str
    revision: str | None = None
    path: str | None = None  # Of a file or a folder in the repository.
    tag: str | None = None  # A quantization, such as Q4_K_M.


def parse(text: str) -> Name | None:
    """None if the text can only be a local path."""
    text = text.strip()
    shown = None
    if site := _SITE.match(text):
        url = urlsplit(text[site.end() :])
        rest, shown = url.path, parse_qs(url.query).get("show_file_info", [None])[0]
    elif re.match(r"https?://", text, re.IGNORECASE):
        raise CheckpointError(f"{text!r} is not on Hugging Face; download it, and give its path")
    else:
        rest = text
    rest = re.sub(r"(:[^@/]+)(@.+)", r"\2\1", rest.rstrip("/"))  # The revision may come last.
    if found := _PAGE.fullmatch(rest) or _NAME.fullmatch(rest):
        name = Name(**{key: each and unquote(each) for key, each in found.groupdict().items()})
        if site and name.repository.split("/")[0] not in ("datasets", "spaces", "collections"):
            return name._replace(path=shown or name.path)
        # A mistyped path should not be sent to the hub.
        is_path = name.path and not name.revision and not name.path.lower().endswith(".gguf")
        if not (site or is_path or name.repository.lower().endswith(_FILE_ENDINGS)):
            return name
    if site:
        raise CheckpointError(f"{text!r} names no model; a model is named as owner/name")
    return None


def is_companion(file: str) -> bool:
    """Whether a GGUF's name says that it is a projector, a drafter or an importance matrix."""
    return bool(_COMPANION.search(PurePosixPath(file).name))


class Choice(NamedTuple):
    path: str  # What to open: a GGUF, a safetensors file or a folder.
    small: list[str]  # The config, the tokenizer and the like.
    weights: list[str]


def choose(name: Name, files: list[str]) -> Choice:
    """`files` are the paths of all files in the repository."""
    path, files = name.path or "", sorted(files)
    if name.tag and name.tag.lower().endswith(".gguf"):
        return choose(name._replace(path=name.tag, tag=None), files)
    if path.lower().endswith(".gguf") and (shards := _shards(path, files)):
        return Choice(shards[0], [], shards)
    folder = PurePosixPath(path).parent if path in files else PurePosixPath(path)
    below = [file for file in files if PurePosixPath(file).is_relative_to(folder)]
    if path and not below:
        raise CheckpointError(f"{name.repository!r} has no {path!r}{_offer(files)}")

    beside = [file for file in below if PurePosixPath(file).parent == folder]
    small = [file for file in beside if file.lower().endswith(_SMALL)]
    small += [file for file in below if PurePosixPath(file).match("additional_chat_templates/*")]
    weights = [file for file in beside if file.lower().endswith(".safetensors")]
    if path in weights and not _SHARD.search(path):
        return Choice(path, small, [path])
    # Mistral's repositories hold each model twice.
    small, weights = ([f for f in each if "consolidated" not in f] for each in (small, weights))
    tag = None if name.tag == "latest" else name.tag
    if weights and not tag and (str(folder / "config.json") in small or not _ggufs(below)):
        return Choice(str(folder), small, weights)
    shards = _shards(_choose_gguf(name.repository, below, tag), files)
    return Choice(shards[0], [], shards)


def _choose_gguf(repository: str, files: list[str], tag: str | None) -> str:
    models = _ggufs(files)
    if not (models or tag):
        raise CheckpointError(f"{repository!r} has no model in safetensors or GGUF files")
    usual = (_tagged(models, each) for each in _USUAL_TAGS)
    found = _tagged(models, tag) if tag else next(filter(None, usual), models)
    if not found:
        raise CheckpointError(f"{repository!r} has no GGUF with the tag {tag!r}{_offer(files)}")
    if len(found) > 1:
        raise CheckpointError(
            f"{repository!r} has several models; name one as {repository}:TAG or "
            f"{repository}/FILE{_offer(found)}"
        )
    return found[0]


def _tagged(files: list[str], tag: str) -> list[str]:
    """Unsloth's repositories may have both Q4_K_M and UD-Q4_K_M. The exact tag then wins."""
    word = re.escape(tag)
    found = [file for file in files if re.search(rf"(?i)(?<![a-z\d]){word}[./-]", file)]
    return [file for file in found if not re.search(rf"(?i)\bUD-{word}", file)] or found


def _ggufs(files: list[str]) -> list[str]:
    """One file for each model."""
    ggufs = (file for file in files if file.lower().endswith(".gguf") and not is_companion(file))
    return sorted({_SHARD.sub("", file): file for file in sorted(ggufs, reverse=True)}.values())


def _shards(path: str, files: list[str]) -> list[str]:
    """Any part of a split file stands for all of them, and so does the name without its count."""
    if path in files and not _SHARD.search(path):
        return [path]
    return [file for file in files if _SHARD.subn("", file) == (_SHARD.sub("", path), 1)]


def _offer(files: list[str]) -> str:
    ggufs = _ggufs(files)
    return f"; its GGUFs are {', '.join(map(quoted, ggufs))}" if ggufs else ""

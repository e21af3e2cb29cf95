"""Downloading models that are given by their Hugging Face name."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from cuqmv._checkpoints import hub_names
from cuqmv._checkpoints.extras import import_from_extra
from cuqmv._checkpoints.files import CheckpointError, File
from cuqmv._checkpoints.hub_names import Choice, Name
from cuqmv._checkpoints.tools.settings import Folder, Settings

Check = Callable[[Settings], object]
# In a GGUF's header this key is followed by its type, which is a string's, and a 64-bit length.
_ARCHITECTURE = re.compile(rb"general\.architecture\x08\0{3}(.)\0{7}", re.DOTALL)
_HEADER_BYTES = 1 << 16  # The gguf package writes that key first.
_PATIENCE_SECONDS = 10


def locate(
    path: str | os.PathLike[str],
    *,
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    gguf_file: str | None = None,
    local_files_only: bool = False,
    force_download: bool = False,
    check: Check | None = None,
) -> str | os.PathLike[str]:
    """A local path for the model, which is downloaded if `path` is a name and no path here.

    Before any weight is downloaded, `check` gets the keys of config.json, or a GGUF's
    `general.architecture`, and may raise. The other options are those of transformers.
    """
    name = hub_names.parse(path) if isinstance(path, str) and not os.path.lexists(path) else None
    if not name or (str(path).startswith(f"{name.repository}/") and os.path.isdir(name.repository)):
        return Path(path, gguf_file) if gguf_file else path
    if revision and name.revision not in (None, revision):
        raise ValueError(f"revision is {revision!r}, but {path!r} names {name.revision!r}")
    if gguf_file and (name.tag or (name.path or "").lower().endswith(".gguf")):
        raise ValueError(f"gguf_file is {gguf_file!r}, but {path!r} already names a GGUF")
    name = name._replace(revision=name.revision or revision)
    if gguf_file:
        name = name._replace(path=str(PurePosixPath(name.path or "", gguf_file)))
    options: dict[str, Any] = {"revision": name.revision, "token": token}
    options |= {"cache_dir": cache_dir and os.path.expanduser(cache_dir)}
    options |= {"local_files_only": local_files_only}
    try:
        hub = import_from_extra("huggingface_hub", "that")
        return _Download(hub, name, options, force_download).run(check)
    except CheckpointError:
        raise
    except Exception as error:  # The library's errors have no common base.
        raise CheckpointError(
            f"{path!r} is no path here, and cannot be downloaded: {_whole_message(error)}"
        ) from error


class _Download:
    """`options` are those that the library's downloads take."""

    def __init__(self, hub: Any, name: Name, options: dict[str, Any], force: bool) -> None:
        self._hub, self._name, self._options, self._force = hub, name, options, force

    def run(self, check: Check | None) -> Path:
        choice = self._choose()
        configs = [file for file in choice.small if PurePosixPath(file).name == "config.json"]
        for config in configs:
            if (settings := Folder(self._fetch(config).parent).read("config.json")) and check:
                check(settings)
        if check and choice.path.lower().endswith(".gguf"):
            self._check_gguf(choice.path, check)
        for file in *choice.small, *choice.weights:
            if file not in configs:
                self._fetch(file)
        return self._snapshot / choice.path

    def _choose(self) -> Choice:
        """Among the repository's files, or among those in the cache if the hub does not answer."""
        if self._options["local_files_only"]:
            return self._choose_cached()
        try:
            api, name = self._hub.HfApi(token=self._options["token"]), self._name
            # With no network this fails at once, where the listing would retry for half a minute.
            api.model_info(name.repository, revision=name.revision, timeout=_PATIENCE_SECONDS)
            files = api.list_repo_files(name.repository, revision=name.revision)
        except Exception:
            with suppress(OSError, CheckpointError):
                return self._choose_cached()
            raise
        return hub_names.choose(name, files)

    def _choose_cached(self) -> Choice:
        self._options["local_files_only"] = True
        name = self._name.repository
        folder = Path(self._hub.snapshot_download(name, allow_patterns=[], **self._options))
        files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
        return hub_names.choose(self._name, [file.as_posix() for file in files])

    def _fetch(self, file: str) -> Path:
        options = self._options | {"force_download": self._force}
        path = Path(self._hub.hf_hub_download(self._name.repository, file, **options))
        # The other files then come from the same commit, and a cached one needs no request.
        self._snapshot = path.parents[file.count("/")]
        self._options["revision"] = self._snapshot.name
        return path

    def _check_gguf(self, file: str, check: Check) -> None:
        """A file that is in the cache costs nothing, and is checked when it is opened."""
        hub, repository, revision = self._hub, self._name.repository, self._options["revision"]
        if hub.try_to_load_from_cache(repository, file, self._options["cache_dir"], revision):
            return
        headers = hub.utils.build_hf_headers(token=self._options["token"])
        response = hub.get_session().get(
            hub.hf_hub_url(repository, file, revision=revision),
            headers=headers | {"Range": f"bytes=0-{_HEADER_BYTES - 1}"},
            timeout=hub.constants.HF_HUB_DOWNLOAD_TIMEOUT,
        )
        hub.utils.hf_raise_for_status(response)
        if found := _ARCHITECTURE.search(start := response.content):
            value = start[found.end() :][: ord(found[1])].decode(errors="replace")
            check(Settings(_Remote(Path(repository, file)), {"general.architecture": value}))


class _Remote(File):
    """A file on the hub, which only lends its name to errors."""

    def __init__(self, path: Path) -> None:
        self.path = path


def _whole_message(error: BaseException) -> str:
    """On one line, with no control codes. The hub's own words may be in the error's cause."""
    texts = [str(error)]
    if hasattr(error.__cause__, "server_message"):
        texts.append(str(error.__cause__))
    line = " ".join(" ".join(texts).split())
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)

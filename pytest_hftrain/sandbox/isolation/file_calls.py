"""Wraps the functions that take a path, so that each is given the one that `Files` chooses."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pytest_hftrain.compat import huggingface
from pytest_hftrain.sandbox.isolation import links
from pytest_hftrain.sandbox.isolation.files import WRITING, Files, absolute, active, unrouted
from pytest_hftrain.sandbox.isolation.mirror import LARGEST_COPY
from pytest_hftrain.util.patches import Patches

HANDLES_USERS_OBJECTS = True


class _Argument(NamedTuple):
    position: int
    name: str
    use: str
    """"read", "list", a kind of change, or "mode" where the next argument says which."""
    dir_fd: str = "dir_fd"


def _first(use: str, name: str = "path") -> list[_Argument]:
    return [_Argument(0, name, use)]


def _second(use: str, name: str) -> list[_Argument]:
    return [_Argument(1, name, use)]


_TARGET = _Argument(1, "dst", "name", "dst_dir_fd")
_MOVE = [_Argument(0, "src", "name", "src_dir_fd"), _TARGET]
# Python's own. Each raises an audit event, at which the write is prepared.
_STANDARD = {
    **dict.fromkeys(
        ("builtins:open", "io:open", "tarfile:bltn_open", "bz2:_builtin_open"),
        _first("mode", "file"),
    ),
    "os:open": _first("mode"),
    **{
        f"os:{name}": _first("read")
        for name in ("access", "readlink", "listxattr", "getxattr", "statvfs", "pathconf")
    },
    "os:listdir": _first("list"),
    **{f"os:{name}": _first("name") for name in ("mkdir", "remove", "unlink", "rmdir")},
    **{
        f"os:{name}": _first("content")
        for name in ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr")
    },
    "os:rename": _MOVE,
    "os:replace": _MOVE,
    "shutil:move": _MOVE,  # it compares the two paths, to refuse a move into the folder itself
    "os:link": [_Argument(0, "src", "content", "src_dir_fd"), _TARGET],
    "sqlite3:connect": _first("content", "database"),
    "tempfile:NamedTemporaryFile": [_Argument(6, "dir", "content")],
    "tempfile:mkstemp": [_Argument(2, "dir", "content")],
    "tempfile:mkdtemp": [_Argument(2, "dir", "content")],
}
# From Python 3.12 these no longer go through `os.stat` and `open`.
_WINDOWS = {
    **{f"ntpath:{name}": _first("read") for name in ("exists", "lexists", "isfile", "isdir")},
    "_winapi:CopyFile2": [_Argument(0, "", "read"), _Argument(1, "", "overwrite")],
}
# Native code, which raises none. For a writer that is not here, the kernel refuses the write.
_NATIVE = {
    "torch:save": _second("overwrite", "f"),
    "torch.jit:save": _second("overwrite", "f"),
    "torch.jit:ScriptModule.save": _second("overwrite", "f"),
    "torch.jit:load": _first("read", "f"),
    "torch:UntypedStorage.from_file": _first("read", "filename"),
    "safetensors:serialize_file": _second("overwrite", "filename"),
    "safetensors:safe_open": _first("read", "filename"),
    "tokenizers:Tokenizer.save": _second("overwrite", "path"),
    "tokenizers:Tokenizer.from_file": _first("read"),
    "tokenizers.models:Model.save": _second("folder", "folder"),
    "sentencepiece:SentencePieceProcessor.LoadFromFile": _second("read", "arg"),
    "pyarrow:OSFile": _first("mode"),
    "pyarrow:memory_map": _first("mode"),
    "pyarrow.ipc:new_file": _first("overwrite", "sink"),
    "pyarrow.ipc:new_stream": _first("overwrite", "sink"),
    "pyarrow.csv:write_csv": _second("overwrite", "output_file"),
    "pyarrow.csv:read_csv": _first("read", "input_file"),
    "pyarrow.feather:write_feather": _second("overwrite", "dest"),
    "pyarrow.feather:read_table": _first("read", "source"),
    "pyarrow.parquet:ParquetWriter.__init__": _second("overwrite", "where"),
    "pyarrow.parquet:ParquetFile.__init__": _second("read", "source"),
    "pyarrow.parquet:read_table": _first("list", "source"),
    "pyarrow.parquet:write_to_dataset": _second("folder", "root_path"),
    "h5py:File.__init__": _second("mode", "name"),
    "cv2:imwrite": _first("overwrite", "filename"),
    "cv2:imread": _first("read", "filename"),
}


def install(patches: Patches) -> None:
    for place, arguments in (_STANDARD | (_WINDOWS if links.IS_WINDOWS else {})).items():
        _wrap(patches, place, functools.partial(_route, arguments, False))
    for place, arguments in _NATIVE.items():
        _wrap(patches, place, functools.partial(_route, arguments, True))
    others: dict[str, Callable[..., Any]] = {
        "os:stat": _stat,
        "os:lstat": _stat,
        "os:scandir": _scandir,
        "os:symlink": _symlink,
        "os:chdir": _chdir,
        "shutil:rmtree": _rmtree,
        "numpy:memmap.__new__": _memmap,
        "transformers.training_args:TrainingArguments.__post_init__": _output_folder,
        huggingface.CACHE_FILE_METHOD: _cache_file,
        "datasets.data_files:resolve_pattern": _data_files,
    }
    for place, wrapper in others.items():
        _wrap(patches, place, wrapper)


def _wrap(patches: Patches, place: str, wrapper: Callable[..., Any]) -> None:
    # Some exist on one system alone, and the others belong to libraries that we do not require.
    optional = ("os", "_winapi", "tarfile", "bz2", "sentencepiece", "h5py", "cv2")
    patches.at(place, wrapper, place.partition(":")[0] in optional)


def _route(
    arguments: list[_Argument],
    is_native: bool,
    original: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    given = list(args)
    for argument in arguments if (files := active()) else ():
        assert files
        is_positional = len(given) > argument.position
        path = given[argument.position] if is_positional else kwargs.get(argument.name)
        use = _use(argument, given, kwargs)
        if path is None or not (path := _with_folder(path, use, argument.dir_fd, kwargs)):
            continue
        if use in ("read", "list"):
            path = files.for_reading(path, with_entries=use == "list")
        else:
            path = files.for_writing(path, "name" if use == "name" else "content")
            if is_native and absolute(path):
                _announce_write(path, use)
        if is_positional:
            given[argument.position] = path
        else:
            kwargs[argument.name] = path
    return original(*given, **kwargs)


def _use(argument: _Argument, args: list[Any], kwargs: dict[str, Any]) -> str:
    if argument.use != "mode":
        return argument.use
    after = args[argument.position + 1 :]
    mode = after[0] if after else kwargs.get("flags", kwargs.get("mode", "r"))
    if isinstance(mode, int):
        return "content" if mode & WRITING else "list"
    return "overwrite" if "w" in str(mode) else "content" if set(str(mode)) & set("ax+") else "read"


def _with_folder(path: Any, use: str, keyword: str, kwargs: dict[str, Any]) -> Any:
    """Return a written path joined to its `dir_fd`, or None to leave the argument as it is."""
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    if kwargs.get(keyword) is None:
        return path
    if use in ("read", "list") or sys.platform != "linux":
        return None
    return os.path.join(os.readlink(f"/proc/self/fd/{kwargs.pop(keyword)}"), os.fsdecode(path))


def _announce_write(path: Any, use: str) -> None:
    """Raise the audit events that Python would, had it made the write."""
    inside = os.listdir(path) if use == "folder" and os.path.isdir(path) else []
    small = (Path(path, name) for name in inside if name.endswith((".txt", ".json")))
    for file in (os.fspath(path), *map(str, small)):
        sys.audit("open", file, "w", os.O_WRONLY | (os.O_TRUNC if use == "overwrite" else 0))


def _stat(original: Callable[..., os.stat_result], /, path: Any, **options: Any) -> os.stat_result:
    """Show the mirror's links as what they stand for, so that `resolve()` stays in the mirror."""
    if not (files := active()) or options.get("dir_fd") is not None:
        return original(path, **options)
    path = files.for_reading(path)
    found = original(path, **options)
    if stat.S_ISLNK(found.st_mode) and _source_of(files, path):
        with unrouted():
            return os.stat(path)
    return found


def _source_of(files: Files, path: Any) -> str | None:
    """Return the user's file or folder, where `path` is a link of the mirror's."""
    with unrouted():
        return files.mirror.source_of(os.path.abspath(os.fsdecode(path)))


class _Entry:
    """A `DirEntry` as the program expects it: under the path that it listed, and not a link."""

    def __init__(self, entry: os.DirEntry[Any], folder: Any, files: Files) -> None:
        self.name, self.path = entry.name, os.path.join(folder, entry.name)
        self._entry, self._source = entry, None
        if entry.is_symlink() or links.IS_WINDOWS:
            with unrouted():
                self._source = None if links.is_hard(entry.path) else _source_of(files, entry)

    def __fspath__(self) -> Any:
        return self.path

    def __getattr__(self, name: str) -> Any:
        if self._source and name in ("is_symlink", "is_junction"):
            return lambda: False
        if self._source and name in ("is_dir", "is_file", "stat"):
            method = getattr(Path(self._source), name)
            return unrouted()(lambda **_: method())
        return getattr(self._entry, name)


def _scandir(original: Callable[..., Any], /, path: Any = None) -> Any:
    files, folder = active(), os.curdir if path is None else path
    if not files or isinstance(folder, int):
        return original(path)
    listed = files.for_reading(folder, with_entries=True)
    with unrouted():
        is_mirrored = os.fsdecode(os.path.realpath(listed)).startswith(files.mirror.root)
    entries = original(listed)
    if not is_mirrored and listed is folder:
        return entries
    with entries:
        return _Listing([_Entry(entry, folder, files) for entry in entries])


class _Listing(contextlib.AbstractContextManager["_Listing"], Iterator[_Entry]):
    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *_: Any) -> None:
        self._entries = iter(())

    __exit__ = close


def _symlink(original: Callable[..., None], /, src: Any, dst: Any, *args: Any, **kw: Any) -> None:
    """Point a link in scratch at the mirror of its target, so that both names stay one file."""
    if files := active():
        dst = _with_folder(dst, "name", "dir_fd", kw) or dst
        dst = files.for_writing(dst, "name") if kw.get("dir_fd") is None else dst
        if os.path.isabs(src) and (absolute(dst) or "").startswith(files.mirror.scratch):
            src = files.for_writing(src)
    original(src, dst, *args, **kw)


def _rmtree(original: Callable[..., None], /, path: Any, *args: Any, **kwargs: Any) -> None:
    """Remove a folder of the mirror with its links, which saves mirroring all that is below it."""
    if not (files := active()):
        return original(path, *args, **kwargs)
    path = files.for_writing(_with_folder(path, "name", "dir_fd", kwargs) or path, "name")
    files.prepare(path, "name")
    with unrouted():
        return original(path, *args, **kwargs)


def _chdir(original: Callable[..., None], /, path: Any) -> None:
    if (files := active()) and absolute(path):
        path = _in_mirror(files, path)
    original(path)


def _in_mirror(files: Files, folder: Any) -> str:
    """Return a folder's mirror, made ready for shell commands and native code to write into."""
    mirrored = os.path.abspath(os.fsdecode(files.for_writing(folder)))
    with unrouted():
        if mirrored.startswith(files.mirror.scratch):
            files.mirror.claim(mirrored)
    return mirrored


def _memmap(original: Callable[..., Any], /, kind: type, *args: Any, **kwargs: Any) -> Any:
    """Map a large file privately in NumPy's default mode, which programs that only read leave."""
    files, path = active(), args[0] if args else kwargs.get("filename")
    if files and len(args) < 3 and "mode" not in kwargs and (full := absolute(path)):
        with unrouted():
            real = os.path.realpath(files.for_reading(full))
            is_users = os.path.isfile(real) and not files.mirror.may_write(real)
        if is_users and os.path.getsize(real) > LARGEST_COPY // 20:
            kwargs["mode"] = "c"
    return original(kind, *args, **kwargs)


def _output_folder(original: Callable[..., None], arguments: Any) -> None:
    """Spell an absolute `output_dir` as its mirror, for the commands that are handed it."""
    folder = vars(arguments).get("output_dir")
    if (files := active()) and folder and os.path.isabs(os.path.expanduser(folder)):
        arguments.output_dir = _in_mirror(files, os.path.expanduser(folder))
    original(arguments)


def _cache_file(original: Callable[..., str], dataset: Any, fingerprint: str) -> str:
    """Have `Dataset.map` reuse a result that lies beside the data, and put new ones in scratch."""
    usual, files = original(dataset, fingerprint), active()
    if not files or os.path.exists(usual):
        return usual
    return os.path.join(files.mirror.scratch, "tmp", os.path.basename(usual))


def _data_files(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[str]:
    """Name unchanged files by their real paths, as the datasets cache is keyed by path."""

    def named(file: str) -> str:
        if not (files := active()) or not os.path.isfile(file):
            return file
        seen = os.path.abspath(files.for_reading(file))
        real = files.mirror.original(seen)
        with unrouted():
            same = os.path.isfile(real) and os.path.getmtime(real) == os.path.getmtime(seen)
        return Path(real if same else seen).as_posix()

    return list(map(named, original(*args, **kwargs)))

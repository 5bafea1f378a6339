"""Notes where the rows come from: the program's tables, and what it gives its processors.

Tables are held by reference and calls are noted up to a limit, so a large build is hardly slower.
"""

from __future__ import annotations

import functools
import itertools
import json
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from pytest_hftrain.compat import huggingface
from pytest_hftrain.core.frames import is_ours, is_users
from pytest_hftrain.util.patches import Patches

MAP_OPTIONS = ("with_indices", "with_rank", "input_columns", "batched", "fn_kwargs")
"""The keywords of `Dataset.map` that decide how its function is called."""
_ORIGIN = "hftrain_origin"
_LIST_ITERATOR: type = type(iter([]))
_MOST_CALLS, _MOST_ROWS, _MOST_PICTURES = 256, 2000, 32


@dataclass(eq=False)
class Table:
    """The rows that the program had at one step."""

    step: str
    stack: list[traceback.FrameSummary]
    """The user's line, where one of theirs was running."""
    rows: Any
    """A list of mappings, a mapping of columns, a DataFrame, or one of datasets' classes."""
    render: Callable[..., Any] | None = None
    """Where the rows are conversations that were given to a chat template: that template."""
    repeat: Callable[[list[int]], Any] | None = None
    """Where a `map` made them from a cache or in other processes: runs it on some rows here."""


@dataclass(frozen=True)
class _Origin:
    """How a Dataset was made. It is kept on the Dataset, whose copies so inherit it."""

    table: Table | None
    parent: _Origin | None = None
    parents_row: Callable[[int], int] = int

    def __deepcopy__(self, memo: Any) -> _Origin:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def ancestors(data: Any, row: int) -> Iterator[tuple[Table, int]]:
    """Yield the tables that a Dataset's row came through, last first, with its number in each."""
    origin = getattr(data, "__dict__", {}).get(_ORIGIN)
    while origin:
        if origin.table:
            yield origin.table, row
        origin, row = origin.parent, origin.parents_row(row)


@dataclass(frozen=True)
class Clip:
    """A recording that an audio processor was given, in samples before and after."""

    given: int
    kept: int
    rate: int
    stack: list[traceback.FrameSummary]


@dataclass
class Origins:
    """All that was noted, in the order in which it happened."""

    tables: dict[Any, Table] = field(default_factory=dict)
    clips: list[Clip] = field(default_factory=list)
    pictures: list[Table] = field(default_factory=list)
    """The calls of image processors that were given masks or boxes, each with a single row."""
    names: dict[str, int] = field(default_factory=dict)
    """The variables that held a list or a dict of texts, each with its length."""
    _calls: int = 0
    _is_in_a_step: bool = False

    def install(self, patches: Patches) -> None:
        dataset = "datasets.arrow_dataset:Dataset"
        patches.at(f"{dataset}.__init__", self._construct)
        for name in ("map", "select", "filter", "add_column"):
            patches.at(f"{dataset}.{name}", functools.partial(self._step, name))
        patches.at("datasets.iterable_dataset:IterableDataset.map", self._stream)
        patches.around(json, "loads", self._parse)
        self.watch_calls(patches)

    def forget(self) -> None:
        """Drop what an earlier program left, such as one that prepared the data."""
        self.tables, self.clips, self.pictures, self._calls = {}, [], [], 0

    def watch_calls(self, patches: Patches) -> None:
        tokenizer = "tokenization_utils_base:PreTrainedTokenizerBase"
        for place, wrapper in {
            f"{tokenizer}.__call__": self._tokenize,
            f"{tokenizer}.encode": self._tokenize,
            f"{tokenizer}.apply_chat_template": self._template,
            "processing_utils:ProcessorMixin.apply_chat_template": self._template,
            "feature_extraction_sequence_utils:SequenceFeatureExtractor.pad": self._clips,
            "image_processing_utils:BaseImageProcessor.__call__": self._picture,
        }.items():
            patches.at(f"transformers.{place}", wrapper)

    def _add(self, key: Any, step: str, stack: Any, rows: Sequence[Any]) -> Table:
        table = self.tables.setdefault(key, Table(step, stack, []))
        table.rows += rows[: _MOST_ROWS - len(table.rows)]
        return table

    def _note_variables(self, frames: Sequence[FrameType], with_globals: bool) -> None:
        """Note the tables that these frames hold, and the single rows that they work on."""
        for frame in reversed(frames):
            is_own = is_users(frame.f_code.co_filename)
            found = {**(frame.f_globals if with_globals and is_own else {}), **frame.f_locals}
            found |= getattr(found.get("self"), "__dict__", {}) if is_own else {}
            for name, value in found.items():
                step = f"the variable {name}" if is_own else f"the rows for {frame.f_code.co_name}"
                if is_own and type(value) in (list, dict) and type(next(iter(value), 0)) is str:
                    self.names[name] = len(value)
                held = list(value.values()) if _is_named(value, "DatasetDict") else [value]
                if type(value) is _LIST_ITERATOR:
                    step, held = "the rows in the loop", list(value.__reduce__()[1])
                for table in held:
                    if _is_table(table) and _ORIGIN not in getattr(table, "__dict__", ()):
                        self.tables.setdefault(id(table), Table(step, _line(frames), table))
                    elif is_own and _is_row(table) and not name.startswith("__"):
                        self._add((frame.f_code, name), step, _line([frame]), [dict(table)])

    def _call(self, step: str, rows: Callable[[], list[Any]]) -> Table | None:
        self._calls += 1
        if self._calls > _MOST_CALLS:
            return None
        frames = _users_frames()
        key = (step, *((frame.f_code, frame.f_lineno) for frame in frames[:1]))
        self._note_variables(frames, with_globals=key not in self.tables)
        return self._add(key, step, _line(frames), rows())

    def _tokenize(self, original: Callable[..., Any], own: Any, /, *args: Any, **kw: Any) -> Any:
        def rows() -> list[Any]:
            names = ("text", "text_pair", "text_target")
            given = dict(zip(names, args, strict=False)) | kw
            texts = {name: given[name] for name in names if isinstance(given.get(name), str | list)}
            first = next(iter(texts.values()), "")
            is_words = kw.get("is_split_into_words") and first and isinstance(first[0], str)
            if isinstance(first, str) or is_words:
                return [texts]
            together = itertools.islice(zip(*texts.values(), strict=False), _MOST_ROWS)
            return [dict(zip(texts, values, strict=True)) for values in together]

        self._call("the tokenizer", rows)
        return original(own, *args, **kw)

    def _template(self, original: Callable[..., Any], own: Any, /, *args: Any, **kw: Any) -> Any:
        def rows() -> list[Any]:
            given = args[0] if args else kw.get("conversation")
            if not isinstance(given, list) or not given:
                return []
            chats = given if isinstance(given[0], list) else [given]
            return [dict(messages=list(chat), tools=kw.get("tools")) for chat in chats[:_MOST_ROWS]]

        if (table := self._call("the chat template", rows)) and not table.render:
            template = kw.get("chat_template")
            table.render = functools.partial(original, own, chat_template=template, tokenize=False)
        return original(own, *args, **kw)

    def _clips(self, original: Callable[..., Any], own: Any, /, *args: Any, **kw: Any) -> Any:
        name, given = own.model_input_names[0], args[0] if args else None
        waves = given.get(name, ()) if isinstance(given, Mapping) else ()
        # Some extractors pad spectrograms, whose length is no count of samples.
        lengths = [len(wave) for wave in waves if getattr(wave, "size", 0) == _length(wave)]
        padded = original(own, *args, **kw)
        if len(self.clips) < _MOST_ROWS and lengths:
            frames = _users_frames()
            self._call("the feature extractor", list)
            self.clips += [
                Clip(length, min(length, len(wave)), own.sampling_rate, _line(frames))
                for length, wave in zip(lengths, padded[name], strict=False)
            ]
        return padded

    def _picture(self, original: Callable[..., Any], own: Any, /, *args: Any, **kw: Any) -> Any:
        images, *rest = args or [kw.get("images")]
        targets = rest[0] if rest else kw.get("segmentation_maps", kw.get("annotations"))
        if targets is not None and len(self.pictures) < _MOST_PICTURES:
            is_batch = isinstance(images, list) and isinstance(targets, list)
            pairs = zip(images or (), targets, strict=False) if is_batch else [(images, targets)]
            self.pictures += [
                Table("the image processor", _line(_users_frames()), [dict(image=one, target=its)])
                for one, its in pairs
            ][:_MOST_PICTURES]
        return original(own, *args, **kw)

    def _parse(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        found, caller = original(*args, **kwargs), sys._getframe(2)
        if caller.f_code is json.load.__code__ and caller.f_back:
            caller = caller.f_back
        if is_users(caller.f_code.co_filename) and not self._is_in_a_step:
            if _is_table(found):
                self.tables[id(found)] = Table("the JSON file", _line([caller]), found)
            elif len(getattr(self.tables.get(caller.f_code), "rows", ())) < _MOST_ROWS:
                rows = [dict(found)] if _is_row(found) else []
                self._add(caller.f_code, "the lines of JSON", _line([caller]), rows)
        return found

    def _construct(self, original: Callable[..., None], data: Any, /, *a: Any, **kw: Any) -> None:
        original(data, *a, **kw)
        if not self._is_in_a_step and (frames := _users_frames(with_callee=True)):
            self._note_variables(frames, with_globals=True)
            table = self.tables[id(data)] = Table(frames[0].f_code.co_name, _line(frames), data)
            vars(data)[_ORIGIN] = _Origin(table)

    def _stream(self, original: Callable[..., Any], data: Any, /, *args: Any, **kw: Any) -> Any:
        self.tables.setdefault("stream", Table("the stream", _line(_users_frames()), data))
        return original(data, *args, **kw)

    def _step(
        self, name: str, original: Callable[..., Any], data: Any, /, *args: Any, **kw: Any
    ) -> Any:
        if self._is_in_a_step:
            return original(data, *args, **kw)
        frames, calls = _users_frames(), self._calls
        self._note_variables(frames, with_globals=True)
        parent = vars(data).get(_ORIGIN) or _Origin(
            self.tables.setdefault(id(data), Table("the data set", _line(frames), data))
        )
        self._is_in_a_step, self._calls = True, 0
        try:
            made = original(data, *args, **kw)
        finally:
            was_watched, self._is_in_a_step, self._calls = self._calls > 0, False, calls
        first = args[0] if args else kw.get("function", kw.get("indices"))
        if name in ("select", "filter"):
            origin = _Origin(None, parent, _rows_kept(data, made, first))
        else:
            step = f"map({getattr(first, '__name__', '...')})" if name == "map" else name
            # Token ids alone are of no use here, and may be most of the memory.
            is_ids = "input_ids" in made.column_names and "string" not in str(
                made.data.schema.types
            )
            table = Table(step, _line(frames), [] if is_ids else made)
            if name == "map" and not was_watched and len(data) == len(made):
                options = {key: kw[key] for key in MAP_OPTIONS if key in kw}
                table.repeat = lambda rows: original(
                    data.select(rows),
                    first,
                    **options,
                    keep_in_memory=True,
                    load_from_cache_file=False,
                )
            self.tables[id(table)] = table
            origin = _Origin(table, parent if len(data) == len(made) else None)
        vars(made)[_ORIGIN] = parent if made is data else origin
        return made


def _rows_kept(before: Any, after: Any, asked: Any) -> Callable[[int], int]:
    """Return the function from a row's number after `select` or `filter` to its number before."""
    outer, inner = huggingface.index_map(before), huggingface.index_map(after)
    if hasattr(asked, "__getitem__") and not hasattr(asked, "iloc"):
        return lambda row: int(asked[row])
    if inner is None:
        return int

    def number(row: int) -> int:
        place = inner.column(0)[row]
        return int((place if outer is None else outer.column(0).index(place)).as_py())

    return number


def _users_frames(with_callee: bool = False) -> list[FrameType]:
    """Return the user's running frames, innermost first; before them, the one that they called."""
    stack = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    files = [frame.f_code.co_filename for frame in stack]
    first = next((n for n, file in enumerate(files) if is_users(file)), len(stack))
    own = list(itertools.takewhile(lambda frame: not _runs_checks(frame), stack[first:]))
    callee = [frame for frame in stack[:first] if not is_ours(frame.f_code.co_filename)][-1:]
    if any(map(_runs_checks, stack[:first])):
        return []
    return callee * with_callee + [frame for frame in own if is_users(frame.f_code.co_filename)]


def _runs_checks(frame: FrameType) -> bool:
    """Return whether a frame is that of a build or a probe. What lies beyond it is no program."""
    return bool(frame.f_globals.get("__name__") == "pytest_hftrain.setup.under_test")


def _line(frames: Sequence[FrameType]) -> list[traceback.FrameSummary]:
    return [
        traceback.FrameSummary(code.co_filename, frame.f_lineno, code.co_name, lookup_line=False)
        for frame in frames
        if is_users((code := frame.f_code).co_filename)
    ][:1]


def _length(value: Any) -> int:
    return len(value) if getattr(value, "ndim", 0) else -1


def _is_named(value: Any, *names: str) -> bool:
    """Return whether a value is of one of these classes, whose library may not be imported."""
    kind = type(value)
    return kind.__name__ in names and kind.__module__.startswith(("datasets", "pandas"))


def _is_table(value: Any) -> bool:
    if type(value) is list:
        return len(value) > 1 and type(value[0]) is type(value[-1]) is dict
    if type(value) is dict and value and type(next(iter(value.values()))) is list:
        lengths = {len(column) if type(column) is list else 0 for column in value.values()}
        return len(lengths) == 1 and min(lengths) > 1
    return _is_named(value, "Dataset", "DataFrame")


def _is_row(value: Any) -> bool:
    if _is_named(value, "Series"):
        return bool(value.index.dtype.kind not in "iuf" and len(value) < 100)
    return type(value) is dict and 1 < len(value) < 100 and type(next(iter(value))) is str

"""Has a program go on from its first training to its end, and notes what it does on the way."""

import dataclasses
import functools
import os
import re
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from pytest_hftrain.core.finding import CannotJudge, DoesNotApply, Frame, Raised
from pytest_hftrain.core.frames import is_users
from pytest_hftrain.probes.export import exports, looping, trained, unreached, weights
from pytest_hftrain.probes.export.exports import Export, Seen
from pytest_hftrain.probes.export.later_trainings import Later, LaterTrainings, hashes
from pytest_hftrain.probes.export.model_calls import ModelCalls
from pytest_hftrain.probes.export.time_limit import TimeLimit
from pytest_hftrain.probes.export.trained import Encoding, Trained
from pytest_hftrain.probes.export.uses import Use, UseWatch
from pytest_hftrain.probes.loop.watch import LoopWatch, Record
from pytest_hftrain.sandbox import obstacles
from pytest_hftrain.sandbox.isolation import side_effects
from pytest_hftrain.sandbox.isolation.files import unrouted
from pytest_hftrain.sandbox.isolation.side_effects import Halted
from pytest_hftrain.setup.under_test import USER_ERRORS, LaterSetup, Setup, probe
from pytest_hftrain.step import trace
from pytest_hftrain.target.chain import cause_of
from pytest_hftrain.training.interface import Run
from pytest_hftrain.training.loop.backend import LoopTraining
from pytest_hftrain.util.patches import Patches

_SECONDS_FOR_THE_PROGRAM = 90
_THREAD_SECONDS = 5
_READERS = ("shutil:copyfile", "shutil:move", "peft.peft_model:PeftModel.load_adapter")
_MODEL_FILES = re.compile(
    r"\.(bin|ckpt|gguf|gz|h5|joblib|np[yz]|onnx|pickle|pkl|pt[2eh]?|safetensors|tar|tgz|zip)$"
)


@dataclass
class Timeline:
    """All that was seen from the first training on."""

    trainings: list[Trained] = field(default_factory=list)
    later: list[Later] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    exports: list[Export] = field(default_factory=list)
    checkpoints: list[Path] = field(default_factory=list)
    """The folders that the last training, or one like it, has left by itself."""
    other_files: list[Path] = field(default_factory=list)
    """Those that may hold the model in a form that is not loaded here."""
    has_saved_tokenizer: bool = False
    sources: list[str] = field(default_factory=list)
    """What the program has loaded or copied."""
    raised: Raised | None = None
    causes: set[str] = field(default_factory=set)
    """The classes of that exception and of those behind it, with their bases."""
    halted: str = ""
    """Completes "The program ...", where it was not followed to its end."""
    stopped_at: tuple[Frame, ...] = ()
    undefined: list[tuple[str, Frame]] = field(default_factory=list)
    swallowed: list[Raised] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    has_generated: bool = False
    is_approximate: bool = False
    """Whether the program may have seen fewer steps, or other answers, than it really would."""
    is_program: bool = True
    loop: Record | None = None
    """What a program without a Trainer did in its loops."""
    base_encoding: Encoding | Raised | None = None
    """That of the tokenizer which the last training's was loaded from."""

    @property
    def is_finished(self) -> bool:
        return not self.raised and not self.halted


def of_program(setup: Setup) -> Timeline:
    if not setup.runs_a_program:
        raise DoesNotApply("A factory has nothing after train(): give the script to check that.")
    return follow(setup)


@probe("following the program to its end")
def follow(setup: Setup) -> Timeline:
    if not setup.runs_a_program:
        return _round_trip(setup)
    follower = _Follower(setup)
    return follower.follow_a_loop() if setup.is_loop else follower.follow_each_training()


def of_loop(setup: Setup) -> Record:
    if not setup.is_loop:
        raise DoesNotApply("The Trainer does this itself.")
    record = follow(setup).loop
    assert record
    return record


def _round_trip(setup: Setup) -> Timeline:
    """Train a factory's model for a step, and save it as its user would."""
    own, sandbox = trained.prepare(setup), setup.sandbox
    with setup.borrowed() as training, Patches() as patches:

        def step_and_save() -> Path:
            def run(observers: Any) -> None:
                training.run_steps(Run(own.updates, observers, until=lambda step: True))

            trained.train(setup, own, 0, run)
            sandbox.saves.install(patches)
            patches.set(sandbox.saves, "calls", [])
            patches.set(sandbox.saves, "look", functools.partial(_seen, setup, [own]))
            return training.save_model()

        if isinstance(raised := setup.attempt(step_and_save), Raised):
            raise setup.gap(raised)
        found = Timeline([own], exports=exports.find(setup, []), is_program=False)
        found.exports = [one for one in found.exports if one.files]
        for export in found.exports:
            export.name = "the folder of save_model()"
            export.save = export.save and dataclasses.replace(export.save, at=())
        _load_exports(setup, found)
    return found


def _seen(setup: Setup, trainings: list[Trained], saved: Any) -> Seen:
    loads = setup.sandbox.loads.within(saved) if isinstance(saved, torch.nn.Module) else []
    own = [id(load) for one in trainings for load in one.loads]
    is_reloaded = any(id(load) not in own for load in loads)
    return Seen(weights.of_saved(saved), len(trainings), is_reloaded)


def _load_exports(setup: Setup, found: Timeline) -> None:
    folders = [id(one) for one in found.exports if one.files][-exports.MOST_LOADED :]
    with exports.unrecorded(setup):
        for export in found.exports:
            exports.examine(setup, export, found.trainings, loads=id(export) in folders)
        last = found.trainings[-1]
        if last.encoding and any(one.files and not one.encoding for one in found.exports):
            load = functools.partial(exports.encoding_in, last.tokenizer.name_or_path, last)
            found.base_encoding = setup.attempt(load)


class _Follower:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._sandbox, self._found = setup, setup.sandbox, Timeline()
        self._calls = ModelCalls(setup.sandbox.note)
        self._uses = UseWatch(setup.sandbox, self._found.trainings)
        self._limit = TimeLimit(min(_SECONDS_FOR_THE_PROGRAM, setup.settings.timeout / 4))

    def follow_each_training(self) -> Timeline:
        own = trained.prepare(self._setup)
        return self._follow(functools.partial(self._go_on, self._setup, own))

    def follow_a_loop(self) -> Timeline:
        """Follow the program, and rewind its loop: the other checks go on to run its body."""
        setup = self._setup
        if raised := trace.trace(setup).raised or setup.training.first_step_raised:
            raise CannotJudge(f"The loop's first step raises {raised.kind}.", "forward")
        own, began = trained.prepare(setup, is_rehearsed=False), time.time() - 0.05
        hashes(setup)
        with setup.borrowed() as training:
            assert isinstance(training, LoopTraining)
            loop = training.source
            found = self._follow(functools.partial(self._go_on_looping, loop, own))
            assert found.loop
            looping.tell_the_plan(training, loop, found.loop)
            is_spent = training.is_spent()
        if is_spent:
            setup.discard_training()
        with unrouted():  # should the program be run again, it must not resume from them
            for file in filter(_is_a_model_file, exports.files_since(setup, began)):
                file.unlink()
        return found

    def _follow(self, go_on: Callable[[], None]) -> Timeline:
        setup, found, sandbox = self._setup, self._found, self._sandbox
        containment = sandbox.containment
        self._program = setup.program
        assert self._program
        began, threads = time.time() - 0.05, set(threading.enumerate())
        later = LaterTrainings(setup, found.later)
        self._sandbox.swallowed.clear()
        containment.side_effects.left_out.clear()
        withheld, noted = containment.network.withheld, len(self._sandbox.substitutions)
        try:
            go_on()
            while self._program.waiting is not None:
                waiting = LaterSetup(setup)
                self._forget_untrained_uses(waiting)
                self._go_on(waiting, later.check(waiting, found.trainings))
        except (Halted, *USER_ERRORS) as error:
            if isinstance(error, CannotJudge):
                raise
            self._note_ending(error)
        _end_threads(threads)
        found.uses, found.has_generated = self._uses.uses, self._calls.has_generated
        found.is_approximate |= self._calls.has_repeated
        found.left_out = list(containment.side_effects.left_out)
        found.left_out += ["a request"] * (containment.network.withheld > withheld)
        found.left_out += [note for note in sandbox.substitutions[noted:] if "skipped !" in note]
        written = exports.files_since(setup, began)
        found.exports = exports.find(setup, written)
        found.has_saved_tokenizer = not all(map(exports.is_checkpoint, sandbox.saves.tokenizers))
        found.sources += [load.source for load in self._sandbox.loads.models]
        with unrouted():
            latest = [f for f in written if f.stat().st_mtime >= later.began - 0.05]
        models = list(filter(_is_a_model_file, latest))
        found.checkpoints = sorted({f.parent for f in models if exports.is_checkpoint(f.parent)})
        known = [exports.original(setup, one.path) for one in found.exports if one.files]
        found.other_files = [
            file
            for file in models
            if not exports.is_checkpoint(file) and exports.original(setup, file.parent) not in known
        ]
        if found.trainings:
            _load_exports(setup, found)
        return found

    def _go_on(self, setup: Setup, own: Trained) -> None:
        """Fast-forward the training at which the program waits, and run it on to the next."""
        sandbox, found, program = self._sandbox, self._found, self._program
        assert program
        own.at, self._calls.listener = program.at, self._limit.enforce
        with setup.handed_back() as training, Patches() as patches, self._limit.running():
            self._calls.install(patches)
            sandbox.saves.keep_pushes(patches)
            found.is_approximate |= bool(training.own_callbacks)
            with Patches() as saving:  # a callback's save is of a training that has not ended
                sandbox.saves.install(saving)

                def run(observers: Any) -> Any:
                    returned = training.fast_forward(own.updates, observers, call=program.call)
                    saving.set(self._calls, "is_off", True)  # exports are held to a real answer
                    return returned

                train = functools.partial(trained.train, setup, own, len(found.trainings), run)
                result = setup.attempt(train)
            if isinstance(result, Raised):
                if not found.trainings:
                    raise self._setup.gap(result)
                found.raised = result
                raise Halted("raises in a later training")
            own.earlier = list(found.trainings)
            if found.trainings:
                own.continues = bool(found.trainings[-1].match(own.before).trained)
                found.later[-1].steps = training.steps_taken
            found.trainings.append(own)
            self._watch(patches)
            setup.progress("running the program on from train()")
            self._resume(result)

    def _resume(self, result: Any = None) -> None:
        assert self._program
        with side_effects.stopped():
            try:
                self._program.go_on(result)
            finally:
                self._found.swallowed += self._sandbox.swallowed
                self._sandbox.swallowed.clear()

    def _go_on_looping(self, loop: Any, own: Trained) -> None:
        setup, found, error = self._setup, self._found, None
        trainings = looping.LoopTrainings(setup, loop, own, found.trainings)

        def on_update(model: Any, stepped: list[Any]) -> None:
            trainings.note_update(model, stepped, watch.record.updates)
            self._uses.start_again()

        def listen(*call: Any) -> None:
            self._limit.enforce()
            if found.trainings and not watch.is_in_a_step:
                self._uses.note(*call)

        with Patches() as patches, self._limit.running():
            self._calls.install(patches)
            self._sandbox.saves.keep_pushes(patches)
            self._watch(patches)
            patches.set(self._calls, "follows_a_loop", True)
            self._calls.listener = listen
            watch = LoopWatch(
                setup, loop, patches, on_update, bool(own.task.targets), own.tokenizer
            )
            setup.progress("following the loop")
            try:
                self._resume()
            except BaseException as raised:
                error = raised
                raise
            finally:
                found.loop = watch.finish(error)
                found.is_approximate |= found.loop.is_approximate
                found.later += [
                    Later(one.at, one.is_repeat, is_loop=True) for one in found.trainings[1:]
                ]

    def _watch(self, patches: Patches) -> None:
        def listen(*call: Any) -> None:
            self._limit.enforce()
            self._uses.note(*call)

        def read(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            given = (*args, *kwargs.values())
            paths = (one for one in given if isinstance(one, str | os.PathLike))
            self._found.sources += map(os.fsdecode, paths)
            return original(*args, **kwargs)

        for place in _READERS:
            patches.at(place, read)
        self._calls.listener = listen
        self._uses.install(patches)
        if self._found.trainings:  # for a later one, whose rows are followed too
            self._sandbox.origins.install(patches)
        look = functools.partial(_seen, self._setup, self._found.trainings)
        patches.set(self._sandbox.saves, "look", look)

    def _forget_untrained_uses(self, setup: Setup) -> None:
        """Forget what a later training's models predicted before it: they were not yet trained."""
        parts = {id(part) for one in setup.training.models.values() for part in one.modules()}
        self._uses.forget(lambda use: use.model in parts and not use.match.trained)

    def _note_ending(self, error: BaseException) -> None:
        found, program = self._found, self._program
        assert program
        stack = traceback.extract_tb(error.__traceback__)
        own = [(frame.filename, frame.lineno or 0) for frame in stack if is_users(frame.filename)]
        found.stopped_at = self._sandbox.frames(stack) if own else program.at
        error = cause_of(error)
        if isinstance(error, Halted):
            found.halted = str(error)
        elif not isinstance(error, SystemExit) or error.code:
            found.raised = self._sandbox.raised(error)
            if found.raised.obstacle is obstacles.OWN_FAULT:
                self._setup.blamed(error)
            chain = obstacles.causes(error)
            found.causes = {kind.__name__ for link in chain for kind in type(link).__mro__}
        if not found.is_finished:
            found.undefined = unreached.undefined_names(self._sandbox, program, own)


def _is_a_model_file(file: Path) -> bool:
    return bool(_MODEL_FILES.search(file.name))


def _end_threads(before: set[threading.Thread]) -> None:
    """Wait for the threads that the program has left, which would outlive the sandbox."""
    deadline = time.monotonic() + _THREAD_SECONDS
    with side_effects.stopped():
        for thread in set(threading.enumerate()) - before:
            if isinstance(thread, threading.Timer):
                thread.cancel()
            if not thread.daemon and not thread.name.startswith("ThreadPoolExecutor"):
                thread.join(max(deadline - time.monotonic(), 0))

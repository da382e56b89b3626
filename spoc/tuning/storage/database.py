"""Tuning results in SQLite. Each trial is committed as it ends, and any number of processes can share it."""

from __future__ import annotations

import contextlib
import json
import sqlite3
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import filelock
from attrs import asdict, fields, frozen

from spoc.compiler.cache import warn_unwritable
from spoc.errors import SpocWarning
from spoc.files import newer_version_error
from spoc.schema import Score
from spoc.tuning.records import Trial, TrialStatus, params_key

T = TypeVar("T")

FILE_NAME = "tuning.sqlite3"
VERSION = 1
_SCHEMA = (
    """CREATE TABLE runs (
        problem_key TEXT NOT NULL, device_key TEXT NOT NULL, family_key TEXT NOT NULL,
        backend TEXT NOT NULL, platform TEXT NOT NULL, device_name TEXT NOT NULL, driver TEXT NOT NULL,
        kernel TEXT NOT NULL, operation TEXT NOT NULL, arguments TEXT NOT NULL, verified INTEGER NOT NULL,
        reference TEXT NOT NULL,        default_params TEXT NOT NULL, finalists TEXT NOT NULL, updated REAL NOT NULL,
        PRIMARY KEY (problem_key, device_key))""",
    "CREATE INDEX runs_by_family ON runs (family_key)",
    """CREATE TABLE trials (
        problem_key TEXT NOT NULL, device_key TEXT NOT NULL, params_key TEXT NOT NULL, params TEXT NOT NULL,
        status TEXT NOT NULL, time_ms REAL, message TEXT NOT NULL, samples_ms TEXT NOT NULL,
        runs INTEGER NOT NULL, score REAL,
        PRIMARY KEY (problem_key, device_key, params_key))""",
    f"PRAGMA user_version = {VERSION}",
)
_OF_RUN = "problem_key = ? AND device_key = ?"


@frozen(kw_only=True)
class Finalist:
    """A candidate that was timed in a run's finals, as the store keeps it."""

    params: dict[str, Any]
    score: Score
    launch: str
    """A digest of its grid, block and macros, which shows when the user's functions for those have changed."""
    ties: tuple[int, ...]
    """The positions of the other finalists that could not be told from it."""


@frozen(kw_only=True)
class StoredRun:
    """The store's record of one problem on one kind of device. docs/formats.md describes the fields."""

    problem_key: str
    device_key: str
    family_key: str
    backend: str
    platform: str
    device_name: str
    driver: str
    kernel: str
    operation: str
    arguments: str
    verified: bool
    reference: str
    default_params: dict[str, Any]
    finalists: tuple[Finalist, ...]
    """The finalists, the best first. Empty until the run has finished."""
    updated: float

    @property
    def key(self) -> tuple[str, str]:
        return self.problem_key, self.device_key


def _run_from(row: tuple[Any, ...]) -> StoredRun:
    values = dict(zip((field.name for field in fields(StoredRun)), row, strict=True))
    values |= {name: json.loads(values[name]) for name in ("default_params", "finalists")}
    values["finalists"] = tuple(Finalist(**each | {"ties": tuple(each["ties"])}) for each in values["finalists"])
    values["verified"] = bool(values["verified"])
    return StoredRun(**values)


def _put_run(db: sqlite3.Connection, run: StoredRun) -> None:
    row = [json.dumps(value) if isinstance(value, dict | list | tuple) else value for value in asdict(run).values()]
    db.execute(f"INSERT OR REPLACE INTO runs VALUES ({', '.join('?' * len(row))})", row)


def _put_trials(db: sqlite3.Connection, run: StoredRun, trials: Iterable[Trial]) -> None:
    # An update keeps the row's place, which is the order of the trials.
    db.executemany(
        """INSERT INTO trials VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (problem_key, device_key, params_key)
           DO UPDATE SET (status, time_ms, message, samples_ms, runs, score) = (excluded.status, excluded.time_ms,
           excluded.message, excluded.samples_ms, excluded.runs, excluded.score)""",
        [
            (
                *run.key,
                params_key(trial.params),
                json.dumps(trial.params),
                trial.status.value,
                trial.time_ms,
                trial.message.encode(errors="replace").decode(),
                json.dumps(trial.samples_ms),
                trial.runs,
                trial.score,
            )
            for trial in trials
        ],
    )


def _trials_of(db: sqlite3.Connection, run: StoredRun) -> list[Trial]:
    columns = "params, status, time_ms, message, samples_ms, runs, score"
    rows = db.execute(f"SELECT {columns} FROM trials WHERE {_OF_RUN} ORDER BY rowid", run.key)
    return [
        Trial(json.loads(params), TrialStatus(status), time_ms, message, tuple(json.loads(samples)), runs, score)
        for params, status, time_ms, message, samples, runs, score in rows
    ]


def _is_damage(error: sqlite3.Error) -> bool:
    code = (getattr(error, "sqlite_errorcode", None) or 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class Store:
    """The runs and trials in one cache folder. Get one from `open_store`.

    If the file cannot be written, a copy in memory takes its place.
    """

    def __init__(self, cache_dir: Path) -> None:
        self.cache_dir = cache_dir
        self.path = cache_dir / FILE_NAME
        self.generation = 0
        """Rises whenever this process changes a result."""
        self._lock = threading.RLock()
        self._in_memory: sqlite3.Connection | None = None

    @property
    def is_on_disk(self) -> bool:
        return self._in_memory is None

    def runs(self, **equal: str) -> list[StoredRun]:
        """The runs whose columns have these values, the latest first. The columns' names must not come from a user."""
        where = " AND ".join(["1", *(f"{column} = ?" for column in equal)])
        query = f"SELECT * FROM runs WHERE {where} ORDER BY updated DESC"
        return self._transact(lambda db: [_run_from(row) for row in db.execute(query, [*equal.values()])], write=False)

    def trials(self, run: StoredRun) -> list[Trial]:
        return self._transact(lambda db: _trials_of(db, run), write=False)

    def save(self, run: StoredRun, trials: Iterable[Trial]) -> None:
        """Adds to what is stored of the run."""
        self.save_all([(run, list(trials))], replace=False)

    def save_all(self, results: list[tuple[StoredRun, list[Trial]]], *, replace: bool) -> None:
        def put(db: sqlite3.Connection) -> None:
            for run, trials in results:
                if replace:
                    db.execute(f"DELETE FROM trials WHERE {_OF_RUN}", run.key)
                _put_run(db, run)
                _put_trials(db, run, trials)

        self._transact(put, write=True)

    def delete(self, runs: Iterable[StoredRun]) -> None:
        keys = [run.key for run in runs]

        def remove(db: sqlite3.Connection) -> None:
            for table in ("runs", "trials"):
                db.executemany(f"DELETE FROM {table} WHERE {_OF_RUN}", keys)

        if keys:
            self._transact(remove, write=True)

    def flush(self) -> bool:
        """Tries again to write the results that only memory holds. Returns whether all are now on disk."""
        with self._lock:
            held = [(run, self.trials(run)) for run in self.runs()] if self._in_memory else []
            self._in_memory = None
            self.save_all(held, replace=False)
            return self.is_on_disk

    def _transact(self, action: Callable[[sqlite3.Connection], T], *, write: bool) -> T:
        with self._lock:
            self.generation += write
            if self._in_memory is None:
                try:
                    return self._on_disk(action, write)
                except (sqlite3.Error, OSError) as error:
                    warn_unwritable(self.cache_dir, getattr(error, "strerror", None) or str(error))
                    self._in_memory = self._copy_to_memory()
            return self._within(self._in_memory, action, write)

    def _on_disk(self, action: Callable[[sqlite3.Connection], T], write: bool) -> T:
        if write:
            self.cache_dir.mkdir(parents=True, exist_ok=True)

        def attempt() -> T:
            # Reading creates nothing. A connection is not kept, so that none crosses a thread or a fork.
            target = self.path if write or self.path.exists() else ":memory:"
            with contextlib.closing(sqlite3.connect(target, timeout=60, isolation_level=None)) as db:
                return self._within(db, action, write)

        try:
            return attempt()
        except sqlite3.Error as error:
            if not _is_damage(error):
                raise
        # Under a lock and tried again, or one process could set aside the new file that another has made.
        with filelock.FileLock(self.path.with_suffix(".lock")):
            try:
                return attempt()
            except sqlite3.Error as error:
                if not _is_damage(error):
                    raise
                aside = self.path.rename(self.path.with_name(f"{FILE_NAME}.damaged-{time.time_ns()}"))
                message = f"The tuning store is damaged ({error}). It was set aside as {aside}, and a new one begun."
                warnings.warn(message, SpocWarning, stacklevel=2)
        return attempt()

    def _within(self, db: sqlite3.Connection, action: Callable[[sqlite3.Connection], T], write: bool) -> T:
        is_new = self._version(db) == 0
        with db:
            db.execute("BEGIN IMMEDIATE" if write or is_new else "BEGIN")
            if is_new and self._version(db) == 0:
                for statement in _SCHEMA:
                    db.execute(statement)
            return action(db)

    def _version(self, db: sqlite3.Connection) -> int:
        version: int = db.execute("PRAGMA user_version").fetchone()[0]
        if version > VERSION:
            raise newer_version_error(
                f"The tuning store {self.path}",
                version,
                VERSION,
                "It was left untouched. Upgrade spoc, or set $SPOC_CACHE_DIR to another folder.",
            )
        return version

    def _copy_to_memory(self) -> sqlite3.Connection:
        def blank() -> sqlite3.Connection:
            return sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)

        try:
            copy = blank()
            with contextlib.closing(sqlite3.connect(f"{self.path.as_uri()}?mode=ro", uri=True, timeout=1)) as disk:
                disk.execute("SELECT count(*) FROM runs, trials WHERE 0")  # or a locked file would stall the copy
                disk.backup(copy)
            if copy.execute("PRAGMA quick_check").fetchone() == ("ok",):
                return copy
        except sqlite3.Error:
            pass
        return blank()


_stores: dict[Path, Store] = {}


def open_store(cache_dir: Path) -> Store:
    return _stores.get(cache_dir) or _stores.setdefault(cache_dir, Store(cache_dir))

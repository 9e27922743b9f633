"""An SQLite file that never fails: whatever goes wrong with it, its place is taken by memory."""

import contextlib
import logging
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

MOST_BYTES = 64 << 20
_PAGE_BYTES = 4096
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class _DamagedError(sqlite3.DatabaseError):
    sqlite_errorcode = sqlite3.SQLITE_CORRUPT


class Database:
    """For one thread. During an upgrade two processes have the file open."""

    def __init__(self, file: Path | None, schema: str, version: int) -> None:
        #: None while the data is only in memory.
        self.file = file
        self.problem: str | None = None
        self._schema, self._version = schema, version
        self._connection: sqlite3.Connection | None = None

    def transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Does all of the work once, in the file if it can."""
        while True:
            try:
                self._connection = self._connection or self._open()
                with self._connection:
                    return work(self._connection)
            except (sqlite3.Error, OSError) as error:
                if self.file is None:
                    raise
                self._recover(self.file, error)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _open(self) -> sqlite3.Connection:
        if self.file:
            self.file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        connection = sqlite3.connect(self.file or ":memory:")
        try:
            [(version,)] = connection.execute("PRAGMA user_version")
            if version > self._version:
                raise sqlite3.NotSupportedError(f"a newer release wrote it, as version {version}")
            if connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise _DamagedError("it fails SQLite's own check")
            connection.executescript(
                f"""PRAGMA page_size = {_PAGE_BYTES};
                PRAGMA max_page_count = {MOST_BYTES // _PAGE_BYTES};
                PRAGMA journal_mode = WAL;
                PRAGMA synchronous = NORMAL;
                PRAGMA temp_store = MEMORY;
                BEGIN IMMEDIATE;
                {self._schema}
                PRAGMA user_version = {self._version};
                COMMIT;"""
            )
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def _recover(self, file: Path, error: sqlite3.Error | OSError) -> None:
        is_damaged = getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE
        if is_damaged and self.problem is None:
            self.close()
            aside = file.with_name(f"{file.name}.damaged")
            with contextlib.suppress(OSError):
                file.replace(aside)
                for suffix in ("-wal", "-shm"):
                    Path(f"{file}{suffix}").unlink(missing_ok=True)
                self._warn(
                    f"{file} was damaged ({error}): it is now {aside.name}, beside a new one"
                )
                return
        cause = error.strerror if isinstance(error, OSError) else error
        self._warn(f"cannot use {file} ({cause}): history is kept in memory until a restart")
        self.close()
        self.file = None
        self._connection = self._open()
        if not is_damaged:
            self._copy_from(file, self._connection)

    def _copy_from(self, file: Path, memory: sqlite3.Connection) -> None:
        """What a full or read-only disk holds can still be shown."""
        # Without room for its shared memory, SQLite reads only a file that is said not to change.
        for mode in ("mode=ro", "immutable=1"):
            with (
                contextlib.suppress(sqlite3.Error),
                contextlib.closing(
                    sqlite3.connect(f"{file.absolute().as_uri()}?{mode}", uri=True)
                ) as old,
            ):
                if old.execute("PRAGMA user_version").fetchone() == (self._version,):
                    old.backup(memory)
                    memory.execute(f"PRAGMA max_page_count = {2 * MOST_BYTES // _PAGE_BYTES}")
                return

    def _warn(self, problem: str) -> None:
        self.problem = problem
        log.warning("%s; traffic is not affected", problem)

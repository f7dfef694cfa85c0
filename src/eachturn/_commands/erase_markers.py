"""The part of `forget` that works in the app's databases, where a write's marker holds what the write returned.

The marker itself stays, flagged as forgotten, so the write is still not made again.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

from eachturn._store.runtime import Runtime
from eachturn.errors import EachturnError


@dataclass
class StoredResults:
    """`keep` is told of each result that stays, and why. A `job` or `org` of None means any."""

    runtime: Runtime
    keep: Callable[[str], object]
    check_time: Callable[[], None]
    _: KW_ONLY
    dry: bool
    # A database that has failed is not asked again, since each try may take ten seconds.
    _failed: set[str] = field(default_factory=set)

    @cached_property
    def _databases(self) -> list[str]:
        """The app itself is asked, since EACHTURN_DATABASES is missing or out of date until the next sync."""
        try:
            return list(self.runtime.app.databases)
        except Exception as error:
            self._failed.update(self.runtime.settings.database_names)
            self.keep(
                f"The app cannot be imported ({type(error).__name__}), so no database of its own was searched. If it "
                "has one, mend the app and send forget again."
            )
            return []

    def erase(self, uid: str, job: str | None, org: str | None, may_erase: Callable[[str], bool]) -> tuple[int, bool]:
        """Erases a row's results, in each job that `may_erase` allows. Returns how many, and whether that was all."""
        erased, all_gone = 0, True
        for name in self._databases:
            for held_by, count in self._run(name, lambda markers: markers.count_results(uid, job, org)):
                if not may_erase(held_by):
                    all_gone = False
                elif self.dry:
                    erased += count
                else:
                    erased += len(self._run(name, lambda markers, one=held_by: markers.erase_results(uid, one, org)))
        return erased, all_gone and not self._failed

    def name_row(self, uid: str, job: str, org: str | None) -> bool:
        """Names each database that holds results of this row. Returns False if one could not be asked."""
        for name in self._databases:
            if self._run(name, lambda markers: markers.count_results(uid, job, org)):
                self.keep(
                    f"The database {name!r} holds results of the row {uid} of {job}. If that number means this person "
                    "in every run, forget it too, and name the job."
                )
        return not self._failed

    def name_mentions(self, term: str, quotes: Callable[[str], bool], job: str | None, org: str | None) -> None:
        """Names each job whose stored results still hold the term."""
        for name in self._databases:
            for held_by, result in self._run(name, lambda markers: markers.mentioning(term, job, org)):
                if quotes(result):
                    self.keep(
                        f"A result that {held_by} stored in the database {name!r} names them. Forget the row that "
                        "made it by its uid. Otherwise it goes when its marker expires."
                    )

    def _run(self, name: str, statement_for: Callable[..., Any]) -> list[Any]:
        """Runs one statement on a database's markers, and returns its rows. There are none if it failed."""
        from eachturn._databases.database import database

        if name in self._failed:
            return []
        self.check_time()
        try:
            found = database(self.runtime, name)
            return found.on_markers(lambda connection: list(connection.execute(statement_for(found.markers)))) or []
        except EachturnError as error:
            self._failed.add(name)
            self.keep(f"The results in the database {name!r} may still name them. {error} Then send forget again.")
            return []

"""What one effect spends: it is taken from the limits before each claim, and given back if nothing was made.

The commit that holds a claim also holds the run's new total, so a kill can neither lose an amount nor count it twice.
"""

from __future__ import annotations

import math

from eachturn._effects.effect import Effect
from eachturn._engine.limiter import Limiter, LimitReached
from eachturn._model.entries import Entry
from eachturn._model.usage import Usage, figure_text, total
from eachturn.errors import EachturnError

_NOTHING = Usage()


class Spend:
    def __init__(self, effect: Effect) -> None:
        self._effect, self._scope = effect, effect.scope
        self._limiter = effect.scope.turn.state(Limiter)
        self._usage = effect.spends()
        # `money_per_row` has already seen the money that is counted again.
        self._for_row = self._usage - effect.recounted if effect.recounted else self._usage
        # What the present claim adds to the run's total, and what a refusal of its call takes off.
        self.taken = self._refundable = _NOTHING

    def take(self, claim: Entry, seen: Entry | None) -> BaseException | None:
        """Takes what a claim needs. If a limit has no room for it, returns the error to give to `stop`.

        Asking again under the token of a call that this firing left in doubt takes nothing, since that call counted.
        """
        self.taken = self._refundable = _NOTHING
        if not self._usage:
            return None
        limiter = self._limiter
        if seen and claim.asked_at and seen.origin == claim.origin and self._effect.may_ask_again(claim):
            if seen.run_uid == claim.run_uid and limiter.period_at(claim.asked_at) == limiter.period:
                self._refundable = self._usage
            return None if limiter.take(_NOTHING) else LimitReached(_NOTHING)
        if error := self._past_row_limit():
            return error
        if not limiter.take(self._usage):
            return LimitReached(self._usage)
        self.taken = self._refundable = self._usage
        self._note_in_history(self._for_row)
        return None

    def stop(self, error: BaseException) -> BaseException:
        """Ends the turn with the row in flight, or fails the row. Returns what to raise."""
        return self._scope.end_turn(error) if isinstance(error, LimitReached) else self._scope.history.fail(error)

    def not_claimed(self) -> None:
        """Undoes `take`, when the claim was not stored."""
        if self.taken:
            self._limiter.give_back(self.taken)
            self._note_in_history(_NOTHING)
        self.taken = self._refundable = _NOTHING

    def not_made(self) -> None:
        """Takes a stored claim off the run's total. The next commit stores that."""
        refund, self.taken, self._refundable = self._refundable, _NOTHING, _NOTHING
        self._limiter.give_back(self._scope.turn.journal.writer.refund(refund))

    def in_dry_run(self) -> Usage:
        """Counts an effect that a dry turn holds back, and returns what it would spend."""
        if error := self._past_row_limit():
            raise self.stop(error)
        self._note_in_history(self._for_row)
        writer = self._scope.turn.journal.writer
        with self._scope.turn.journal.lock:
            writer.spent += self._usage
        return self._usage

    def _row_limits(self) -> dict[str, float]:
        limits = {currency: self._limiter.bounds.most_per_row(currency) for currency in self._usage.money}
        return {currency: most for currency, most in limits.items() if most < math.inf} if self._scope.step else {}

    def _note_in_history(self, usage: Usage) -> None:
        """The row's history keeps its amounts, so that `money_per_row` also holds over its replays and retries."""
        if self._row_limits():
            self._scope.history.end(None, money=usage.money)

    def _past_row_limit(self) -> EachturnError | None:
        history = self._scope.history
        for currency, most in self._row_limits().items():
            others = (act for act in history.acts() if act.may_be_made and act.number != history.met[-1].number)
            amount = total(Usage(money=act.money) for act in others)[currency] + self._for_row[currency]
            if amount > most:
                whole, remedy = "row", "Mend the row or raise the limit"
                if self._scope.batch:
                    whole, remedy = "batch", "That limit is for a whole batch, so raise it"
                return EachturnError(
                    f"{self._effect.label[:80]} was not made: it would bring the {whole} to "
                    f"{figure_text(currency, amount)}, and money_per_row allows {figure_text(currency, int(most))}. "
                    f"{remedy}, then send retry_failed.",
                    code="ROW_OVER_LIMIT",
                )
        return None

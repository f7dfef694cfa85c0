"""The page that moves the clock and breaks things, and the banner that says what state they are in."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta

from markupsafe import Markup
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.routing import Route

from eachturn._dev.local_app import LocalApp
from eachturn._dev.wire import SERVICES
from eachturn._engine.job_errors import explain
from eachturn.console._request import Visit, page

_STEPS = {
    "1 minute": timedelta(minutes=1),
    "15 minutes": timedelta(minutes=15),
    "1 hour": timedelta(hours=1),
    "1 day": timedelta(days=1),
    "1 week": timedelta(weeks=1),
}
_LONGEST_MOVE = timedelta(days=400)
_DUE_SHOWN = 20


class Controls:
    def __init__(self, local: LocalApp) -> None:
        self._local, self._stack, self._worker = local, local.stack, local.worker

    def routes(self) -> list[Route]:
        changes = {"clock": self.clock, "due": self.due, "kill": self.kill, "service": self.service, "seed": self.seed}
        posts = [page(f"/controls/{name}", view, methods=["POST"]) for name, view in changes.items()]
        return [page("/controls", self.show), *posts]

    def banner(self, visit: Visit) -> str:
        down = [label for service, label in SERVICES.items() if service in self._stack.wire.down]
        template = visit.site.templates.get_template("banner.html")
        return Markup(template.render(visit=visit, url=visit.url, local=self._local, down=down))

    def show(self, visit: Visit, *, error: str | None = None) -> Response:
        return visit.render(
            "controls.html",
            status=400 if error else 200,
            error=error,
            local=self._local,
            steps=_STEPS,
            services=SERVICES,
            coming=self._stack.coming()[:_DUE_SHOWN],
            failures=dict.fromkeys(map(explain, reversed(self._stack.errors.copy()))),
        )

    def clock(self, visit: Visit) -> Response:
        now = self._stack.now
        if "stop" in visit.form:
            self._worker.move_clock(now)
            return visit.redirect("/controls", notice="The clock runs at its usual speed again.")
        if step := _STEPS.get(visit.form.get("by", "")):
            return self._move(visit, (self._worker.moving_to or now) + step)
        try:
            to = datetime.fromisoformat(visit.form.get("to", "").strip())
        except ValueError:
            return self.show(visit, error=f"That is not a date and time. Write one as {now:%Y-%m-%d %H:%M}.")
        to = to if to.tzinfo else to.replace(tzinfo=UTC)
        if not now < to <= now + _LONGEST_MOVE:
            reason = f"The clock only goes forward, by up to {_LONGEST_MOVE.days} days at once."
            return self.show(visit, error=f"{reason} Give a time after {now:%Y-%m-%d %H:%M} UTC.")
        return self._move(visit, to)

    def due(self, visit: Visit) -> Response:
        if not (coming := self._stack.coming()):
            return visit.redirect("/controls", notice="Nothing is due, so the clock was not moved.")
        return self._move(visit, coming[0].time + timedelta(seconds=1))

    def kill(self, visit: Visit) -> Response:
        wire, when = self._stack.wire, visit.form.get("when")
        if when == "now":
            said = "The turn dies at its next call." if self._worker.kill() else "No turn was under way."
        else:
            wire.kills_after_next_effect = when == "after"
            said = "The worker will die after its next email, payment or call." if when == "after" else "Called off."
        return visit.redirect("/controls", notice=said)

    def service(self, visit: Visit) -> Response:
        down, is_down = self._stack.wire.down, "down" in visit.form
        service = visit.form.get("down" if is_down else "up", "")
        if service not in SERVICES:
            raise HTTPException(400, f"There is no such service. Choose from: {', '.join(SERVICES)}.")
        (down.add if is_down else down.discard)(service)
        return visit.redirect("/controls", notice=f"{SERVICES[service]}: {'down' if is_down else 'up'}.")

    def seed(self, visit: Visit) -> Response:
        self._local.load_seed_again()
        return visit.redirect("/tables", notice=f"The tables hold the rows of {self._local.seed_path.name}.")

    def _move(self, visit: Visit, to: datetime) -> Response:
        self._worker.move_clock(to)
        return visit.redirect("/controls", notice=f"The clock moves to {to.astimezone(UTC):%a %Y-%m-%d %H:%M} UTC.")

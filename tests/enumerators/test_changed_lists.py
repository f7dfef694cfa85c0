"""A list with no key is compared whole between turns."""

import pytest
from pydantic import BaseModel

from eachturn import App
from eachturn.enumerators import nested, sequence
from eachturn.errors import StepChanged


class Person(BaseModel):
    name: str


@pytest.mark.parametrize("item", [str, lambda name: Person(name=name), lambda name: {"name": name, "file": object()}])
@pytest.mark.parametrize("later", ["cba", "abd", "dbc"])
def test_any_change_is_refused_and_an_equal_list_is_not(item, later):
    _, cursor = next(sequence([*map(item, "abc")], cursor=None))
    assert len(list(sequence([*map(item, "abc")], cursor=cursor))) == 2
    with pytest.raises(StepChanged, match="Give sequence key="):
        next(sequence([*map(item, later)], cursor=cursor))


def test_a_cursor_of_the_last_release_goes_on_in_its_own_form():
    assert list(sequence(["a", "b"], cursor={"$id": 0, "of": 2})) == [("b", {"$id": 1, "of": 2})]


def test_a_long_range_is_compared_without_walking_it():
    _, cursor = next(sequence(range(10**15), cursor=None))
    with pytest.raises(StepChanged):
        next(sequence(range(1, 10**15 + 1), cursor=cursor))


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_run_stops_when_its_list_comes_in_another_order(stack, is_nested):
    stack.deploy_app(App())
    people, seen = ["ana", "bo", "cy"], []

    def listed(cursor):
        return sequence(people, cursor=cursor)

    def twice(cursor):
        return nested(listed, lambda name, cursor: sequence([name, name], cursor=cursor), cursor=cursor)

    @stack.define
    def greet(data, ctx):
        ctx.job.each_in(twice if is_nested else listed, seen.append, page_size=1)

    stack.fire("greet")
    people.reverse()
    stack.settle()
    assert (stack.run("greet").error.code, seen) == ("JOB_STEP_CHANGED", ["ana"])

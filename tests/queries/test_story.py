"""Find tells one customer's story: every attempt, in support staff's words."""

import pytest

from eachturn import Client
from gym import DECLINED, NO_FUNDS


@pytest.fixture
def client(gym):
    return Client("shop-production")


def test_each_reason_for_a_decline_is_a_cause_of_its_own(gym, client):
    gym.join("ana", "bo", card=NO_FUNDS)
    gym.join("cy", card=DECLINED)
    gym.join("di")
    gym.join("ed", state="lapsed")
    gym.run()
    causes = [(one.code, one.decline_code, one.rows) for one in client.explain("renew").causes]
    assert causes == [("card_declined", "insufficient_funds", 2), ("card_declined", "generic_decline", 1)]
    assert sorted(gym.stack.recipients) == ["di@example.com", "ed@example.com"]

import pytest

from acts import Acts


@pytest.fixture
def acts(stack):
    return Acts(stack)

import secrets

import pytest

from phoenix._transport.token import check_token
from phoenix.errors import UsageError


@pytest.mark.parametrize("token", ["hunter2", "z" * 64, "0110" * 4 + "1" * 9, "password" * 4])
def test_a_weak_token_is_refused_and_not_shown(token):
    with pytest.raises(UsageError, match="PHOENIX_TOKEN is too weak") as raised:
        check_token(token)
    assert token not in str(raised.value)


def test_random_tokens_pass():
    for _ in range(100):
        assert check_token(secrets.token_hex(16)) is None

"""The scope and lifetime of the tokens in buttons and links."""

from datetime import UTC, datetime

import pytest

from isolarm.alerting.action_tokens import LIFETIME_SECONDS, InvalidTokenError
from support.alert_harness import Harness
from support.alerts import NOON, make_firing_alert, make_resolved_alert


def process_alert(harness, alert, now=NOON):
    harness.manager.handle_alerts([alert], announce=True)
    return harness.manager.process_alerts(now)[0].group.id


@pytest.fixture
def harness():
    return Harness()


@pytest.fixture
def token(harness):
    group_id = process_alert(harness, make_firing_alert())
    group = harness.manager.groups.get_group(group_id)
    return harness.manager.action_tokens.create_token("ops", group, "silence", NOON)


def test_any_changed_character_invalidates_a_token(harness, token):
    verify_token = harness.manager.action_tokens.verify_token
    assert len(token) <= 64
    assert verify_token(token, ["ops"], NOON).action == "silence"
    for index, character in enumerate(token):
        changed = token[:index] + ("b" if character == "a" else "a") + token[index + 1 :]
        with pytest.raises(InvalidTokenError, match="not valid"):
            verify_token(changed, ["ops"], NOON)
    with pytest.raises(InvalidTokenError, match="not valid"):
        verify_token(token, ["other"], NOON)


def test_token_expires(harness, token):
    verify_token = harness.manager.action_tokens.verify_token
    assert verify_token(token, ["ops"], NOON + LIFETIME_SECONDS - 1).sink == "ops"
    with pytest.raises(InvalidTokenError, match="has expired"):
        verify_token(token, ["ops"], NOON + LIFETIME_SECONDS)


def test_reopening_invalidates_a_token(harness, token):
    group_id = process_alert(harness, make_resolved_alert(), NOON + 600)
    later = datetime.fromtimestamp(NOON + 3600, UTC)
    reopening = make_firing_alert("b", labels={"host": "a"}, started_at=later, detected_at=later)
    assert process_alert(harness, reopening, NOON + 3600) == group_id
    assert harness.manager.groups.get_group(group_id).occurrence_count == 2
    with pytest.raises(InvalidTokenError, match="reopened"):
        harness.manager.action_tokens.verify_token(token, ["ops"], NOON + 3600)


def test_used_token_is_refused_after_a_restart(harness, token):
    tokens = harness.manager.action_tokens
    tokens.mark_used(tokens.verify_token(token, ["ops"], NOON), "silence")
    harness.commit()
    harness.restart()
    tokens = harness.manager.action_tokens
    with pytest.raises(InvalidTokenError, match="already been used"):
        tokens.check_unused(tokens.verify_token(token, ["ops"], NOON), "silence", NOON)

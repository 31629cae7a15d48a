"""Actions on a group, through the command line, the API and the page."""

import json

import pytest


@pytest.fixture
def incident_id(site):
    return site.find_incident_id("checkout")


def post_action(site, item_id, **request):
    response = site.request(f"/api/groups/{item_id}/actions", "POST", request)
    return response.status, json.loads(response.text)


def test_acknowledgement_records_first_user_and_can_be_undone(site, incident_id):
    output = site.daemon.run_cli("ack", incident_id[:8], "--user", "<b>ana").stdout
    assert output.endswith("is acknowledged by <b>ana.\n")
    _, group = post_action(site, incident_id, action="acknowledge", user="bo")
    assert [(item["kind"], item["user"]) for item in group["actions"]] == [
        ("acknowledge", "<b>ana")
    ]
    assert "Acknowledged by &lt;b&gt;ana, " in site.request(f"/incidents/{incident_id}").text

    form = {"action": "unacknowledge", "user": ""}
    assert site.request(f"/incidents/{incident_id}/actions", "POST", form=form).status == 303
    _, group = post_action(site, group["id"], action="unacknowledge")
    assert (group["acknowledged_by"], group["actions"][-1]["user"]) == (None, "page")


def test_repeated_silence_action_adds_no_silence(site, incident_id):
    _, group = post_action(site, incident_id, action="silence", user="ana")
    silences = site.get_json("/api/silences")
    post_action(site, incident_id, action="silence", user="bo")
    assert site.get_json("/api/silences") == silences
    assert {item["comment"] for item in silences} == {f"group {group['id']}, by ana"}
    assert site.get_json(f"/api/incidents/{incident_id}")["is_held"]
    for silence in silences:
        site.request(f"/api/silences/{silence['id']}", "DELETE")
    assert not site.get_json(f"/api/incidents/{incident_id}")["is_held"]


def test_invalid_action_is_rejected(site, incident_id):
    assert post_action(site, "zzzz", action="acknowledge")[0] == 404
    assert post_action(site, incident_id, action="delete")[0] == 400
    assert post_action(site, incident_id, action="acknowledge", user=" ")[0] == 400

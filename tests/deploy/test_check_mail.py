"""`eachturn check` says what a connection's own configuration set needs."""

import json
from pathlib import Path

from adopting import as_first_released, eachturn, edit

TEMPLATE = Path("template.yaml")


def findings():
    report = json.loads(eachturn("check", "--json").stdout)
    return report["problems"], report["notes"]


def test_a_configuration_set_needs_a_grant_and_an_event_rule(tmp_path, monkeypatch):
    eachturn("init", str(tmp_path / "shop"))
    monkeypatch.chdir(tmp_path / "shop")
    as_first_released(".")
    edit(Path("src/shop/__init__.py"), "Email(", 'Email(configuration_set="news", ')
    (problem,), (note,) = findings()
    assert "no grant of ses:SendEmail on configuration-set/news" in problem
    assert "in EmailEvents" in note

    text = TEMPLATE.read_text().replace("configuration-set/${ConfigurationSet}", "configuration-set/*")
    TEMPLATE.write_text(text.replace("[!Ref ConfigurationSet]", "[!Ref ConfigurationSet, news]"))
    assert findings() == ([], [])

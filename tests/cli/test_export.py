import re
import subprocess

import pytest
import yaml

from sidecar.cli import main
from tests.programs import ROOT, find

SOURCES = {
    "rules.yml": "deploy/prometheus/rules.yml",
    "dashboard.json": "deploy/grafana/dashboards/sidecar.json",
    "alertmanager.yml": "deploy/alertmanager/alertmanager.yml",
    "runbooks.md": "docs/runbooks.md",
}


def export(*args):
    with pytest.raises(SystemExit) as stopped:
        main(["export", *map(str, args)])
    return stopped.value.code


def test_the_exported_files_and_the_charts_equal_their_one_source(tmp_path):
    assert export(tmp_path / "new") == 0
    sources = {name: (ROOT / source).read_bytes() for name, source in SOURCES.items()}
    assert {path.name: path.read_bytes() for path in (tmp_path / "new").iterdir()} == sources
    for name in ("rules.yml", "dashboard.json"):
        assert (ROOT / "deploy/helm/files" / name).read_bytes() == sources[name]


def test_the_runbooks_link_to_no_file_that_is_left_behind(tmp_path):
    assert export(tmp_path) == 0
    assert re.findall(r"\]\((?!#|https:)[^)]*\)", (tmp_path / "runbooks.md").read_text()) == []


def test_the_links_can_be_set(tmp_path):
    runbooks = "http://localhost:3000/docs/runbooks.md?a=1&b=%20"
    assert export(tmp_path, "--runbook-url", runbooks, "--grafana-url", "https://grafana.example.com/") == 0
    rules = yaml.safe_load((tmp_path / "rules.yml").read_text())
    assert rules["groups"][0]["rules"][0]["labels"] == {"runbooks": runbooks, "grafana": "https://grafana.example.com"}
    subprocess.run([find("promtool"), "check", "rules", tmp_path / "rules.yml"], check=True, capture_output=True)


@pytest.mark.parametrize("url", ['http://a"b', "http://a/{{b}}", "http://a/#b", "http://a\n"])
def test_a_link_that_would_break_the_rules_is_refused(tmp_path, capsys, url):
    assert export(tmp_path, "--grafana-url", url) == 2
    assert "--grafana-url cannot be" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_an_edited_file_is_replaced_only_on_request(tmp_path, capsys):
    assert export(tmp_path) == export(tmp_path) == 0
    (tmp_path / "alertmanager.yml").write_text("mine")
    assert export(tmp_path) == 2
    assert "alertmanager.yml" in capsys.readouterr().err
    assert (tmp_path / "alertmanager.yml").read_text() == "mine"
    assert export(tmp_path, "--force") == 0
    assert "receivers" in (tmp_path / "alertmanager.yml").read_text()


def test_a_file_in_the_folders_place_is_one_line(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert export(tmp_path / "file") == 2
    assert capsys.readouterr().err == f"error: cannot write to {tmp_path / 'file'}: File exists\n"

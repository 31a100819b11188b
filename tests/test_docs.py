"""The manual's commands run, and its reference is in step with configs/."""

import re
import shlex
from pathlib import Path

import pytest
import yaml
from helpers import REPO, write

from trainkit.commands import COMMANDS
from trainkit.config.compose import Composer
from trainkit.config.sources import root_values, shipped
from trainkit.config.tree import COMPONENTS, GROUPS, flatten

PAGES = [REPO / "README.md", *sorted(REPO.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"(?ms)^```(sh|python|yaml)\n(.*?)^```", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_offline_commands_run(cli, page):
    ran = 0
    for language, code in blocks(page):
        if file := re.match(r"# (\S+\.(?:py|yaml))\n", code):
            write(file[1], code)
            if language == "yaml":
                assert cli(f"experiment={file[1]}", "--cfg", "job")[0] == 0
        elif language == "python":
            exec(code, {})
        for line in code.splitlines() if language == "sh" else ():
            words = shlex.split(line.removeprefix("python -m "), comments=True)
            if words[:1] == ["trainkit"]:
                status, _, err = cli(*words[1:])
                assert status == 0, f"{line}\n{err}"
                ran += 1
    assert ran


def test_the_reference_is_in_step_with_the_configs():
    lines = (REPO / "docs/config.md").read_text(encoding="utf-8").splitlines()
    cells = (line.strip("| ").split(" | ") for line in lines if line.startswith("| "))
    rows = {first.replace("`", ""): re.findall(r"`([^`]+)`", second) for first, second, *_ in cells}
    expected = {group: set(Composer().options(group)) for group in GROUPS}
    root = root_values()
    expected["every data"] = set(flatten(common := root.pop("data")))
    expected["every optim"] = set(root.pop("optim"))
    expected |= {
        f"every {group}": {key for node in shipped(group).values() for key in node} for group in ("device", "sweep")
    }
    for group in COMPONENTS:
        for name, node in shipped(group).items():
            if keys := set(node) - {"_target_", "groups", *common}:
                expected[f"{group}={name}"] = keys
    assert {key: set(rows[key]) for key in expected} == expected
    assert {key for key in rows if "=" in key} <= set(expected)
    for key, default in root.items():
        assert [yaml.safe_load(value) for value in rows[key]] == ([] if key in ("epochs", "batch_size") else [default])


def test_links_lead_somewhere_and_every_page_and_command_is_mentioned():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))):
            assert Path(page.parent, link).exists(), (page, link)
    readme = PAGES[0].read_text(encoding="utf-8")
    assert all(f"docs/{page.name}" in readme for page in PAGES[1:])
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert all(f"trainkit {command}" in manual for command in COMMANDS if command != "train")

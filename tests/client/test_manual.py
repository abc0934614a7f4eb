"""The manual says what the programs do."""

import re
import subprocess

import pytest

from support.manual import PAGES, REFERENCE, as_printed_now, excerpt, reference_now, says_the_same
from support.programs import ROOT


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_shows_what_its_commands_print(page):
    assert as_printed_now(page, says_the_same) == page.read_text(), "run ./dev manual"


def test_the_reference_the_man_page_and_the_completion_know_every_option(cli):
    assert reference_now() == REFERENCE.read_text(), "run ./dev manual docs/reference.md"
    options = set(re.findall(r"^ +(?:-\w, )?(--[\w-]+)", cli("plan", "--help").stdout, re.M))
    assert {"--pipeline", "--batch"} <= options
    man_page = cli("manual", "man").stdout.replace("\\-", "-")
    assert options <= set(re.findall(r"--[\w-]+", man_page))
    typing = 'COMP_WORDS=(shardplan plan x --); COMP_CWORD=3; _shardplan; echo "${COMPREPLY[@]}"'
    script = f"{cli('manual', 'bash').stdout}\n{typing}"
    assert options <= set(subprocess.check_output(["bash", "-c", script], text=True).split())


@pytest.mark.parametrize(
    ("printed", "is_same"),
    [
        ("Plan 0123456789ab: FSDP  64, 1,020 ms, 1.1% S01R", True),
        ("Plan 0123456789ab: HSDP 64, 1,000 ms, 0.5% S01R", False),
        ("Plan 0123456789ab: FSDP 64, 1,100 ms, 0.5% S01R", False),
        ("Plan 0123456789ab: FSDP 64, 1,000 ms, 0.5% S10R", False),
    ],
)
def test_only_small_changes_leave_a_page_true(printed, is_same):
    shown = "Plan ba9876543210: FSDP 64, 1,000 ms, 0.5% S01R"
    assert says_the_same(printed, shown) == is_same


def test_an_excerpt_marks_what_it_leaves_out():
    printed = "a 1\n\nb 2\n\nc 3\n\nd 4\n\ne 5\n"
    assert excerpt(printed, "z\n\n...\n\nd 0\n") == "a 1\n\n...\n\nd 4\n\n...\n"
    assert excerpt(printed, "d 0\n") == printed


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def test_every_link_leads_somewhere_and_the_readme_to_every_page():
    pages = ROOT / "README.md", *ROOT.glob("docs/*.md")
    broken = []
    for page in pages:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
            target = page.parent / path if path else page
            has_anchors = target.exists() and anchor
            titles = re.findall(r"^#+ (.*)", prose(target), re.M) if has_anchors else []
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            if not target.exists() or anchor not in ("", *anchors):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
    assert not [page.name for page in pages[1:] if f"(docs/{page.name}" not in prose(pages[0])]

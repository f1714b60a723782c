"""Check that links in the documentation resolve and that the documented commands run."""

import re
import shlex
import shutil
from dataclasses import replace

import pytest
from PIL import Image
from typer.testing import CliRunner

from ophtha_daemon.cli import app
from ophtha_daemon.demo.objects import Study
from ophtha_daemon.models.bundle import Bundle
from ophtha_daemon.store import registry
from tests.support import command_reference
from tests.support.harness import DaemonHarness, make_photograph

PAGES = [*command_reference.ROOT.glob("*.md"), *command_reference.ROOT.glob("docs/*.md")]
_COMMAND_PATTERN = re.compile(r"^ *(?:sudo )?(?:\w+=\S+ )*ophtha (.*)$", re.MULTILINE)
DOCUMENTED_COMMANDS = sorted(
    {
        shlex.join(shlex.split(line, comments=True))
        for page in PAGES
        for line in _COMMAND_PATTERN.findall(page.read_text())
    }
)
# These need a peer, reviews, a hold, a terminal, special data or long training, and are run by other tests.
PARSE_ONLY = re.compile(
    r"\b(serve|demo|init|doctor|fetch|restore|crossval|reprocess|resolve|reopen|fit|compare|export images)\b"
    r"|^watch (assign|dismiss)"
    r"|^quickstart|--reviewed|--random-sample|--verify-forms|--label|\[|^purge (?!.*--dry-run)"
)


def test_command_reference_is_current():
    assert command_reference.REFERENCE.read_text() == command_reference.render_reference(), (
        "run python -m tests.support.command_reference"
    )


def test_every_command_help_has_an_example():
    missing = [
        tokens
        for tokens, command in command_reference.iter_commands()
        if not re.search(rf"Example: ophtha (--home \S+ )?{' '.join(tokens[1:])}\b", command.help)
    ]
    assert missing == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory, bundles):
    """A directory with a home and the input files of the documented commands."""
    directory = tmp_path_factory.mktemp("manual") / "work"
    harness, bundle = DaemonHarness(directory / "home"), Bundle.from_directory(bundles["glaucoma"])
    for version in (1, 2, 3):
        manifest = replace(bundle.manifest, name="clinic", version=version)
        with harness.home.database.begin_write() as session:
            written = Bundle.write_directory(
                harness.home.directory / "new", manifest, bundle.load_weights(), ""
            )
            registry.register_bundle(session, harness.home, written)
    harness.run_command("models", "activate", "clinic:1")
    rows = ["patient,eye,label,fundus"]
    (directory / "exports/visit").mkdir(parents=True)
    for number, grade in enumerate(["none", "advanced"] * 6):
        image = Study(str(12345 + number)).build_photograph(make_photograph(grade, 700 + number))
        file = directory / ("exports/visit" if number == 0 else "exports") / f"{number}.dcm"
        image.save_as(file, enforce_file_format=True)
        rows.append(f"{image.PatientID},R,{grade},{file}")
        harness.receive_images(image)
    Image.fromarray(make_photograph()).save(directory / "photo.jpg")
    for name in ("labels.csv", "other-patients.csv", "other-patients/labels.csv", "new-patients/labels.csv"):
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text("\n".join(rows if name == "labels.csv" else rows[:3]))
    harness.run_until_idle()
    harness.home.database.engine.dispose()
    return directory


@pytest.mark.parametrize("line", DOCUMENTED_COMMANDS)
def test_documented_command_runs(line, working_directory, tmp_path, monkeypatch):
    tokens = [token.replace("/srv/", "srv/") for token in shlex.split(line)]
    if PARSE_ONLY.search(line):
        assert_command_exists([token.strip("[].") for token in tokens])
        return
    monkeypatch.chdir(shutil.copytree(working_directory, tmp_path / "work"))
    setup = [["users", "add", *tokens[2:3]]] * (tokens[0] == "users" and tokens[1] not in ("add", "list"))
    setup += [["models", "export", "clinic", tokens[-1]]] * (tokens[:2] == ["models", "import"])
    for arguments in (*setup, tokens + ["--dry-run"] * (tokens[0] == "train")):
        result = CliRunner().invoke(
            app, ["--home", "home", *arguments], "a long passphrase\n", catch_exceptions=False
        )
        assert result.exit_code == 0, result.output


def assert_command_exists(tokens):
    """Assert that the command in `tokens` and all of its options exist."""
    tokens = tokens[2:] if tokens[0] == "--home" else tokens
    (command,) = (
        candidate
        for name, candidate in command_reference.iter_commands()
        if list(name[1:]) == tokens[: len(name) - 1]
    )
    options = {name for parameter in command.params for name in parameter.opts}
    assert {token for token in tokens if token.startswith("--")} <= options

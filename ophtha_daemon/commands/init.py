"""`ophtha init`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from ophtha_daemon.commands.context import get_home_directory
from ophtha_daemon.models.errors import OphthaError

_ADDRESS_PATTERN = r"\[?(?P<host>[^\]]+)\]?:(?P<port>\d+)"
_PEER_PATTERN = rf"(?P<ae_title>.+)@{_ADDRESS_PATTERN}"
_SOURCE_PATTERN = r"(?P<ae_title>.+)@(?P<host>[^:]+|.*:.*:.*)"


def init_home(
    context: typer.Context,
    ae_title: Annotated[str, typer.Option(help="Ophtha's own AE title.")] = "OPHTHA",
    port: Annotated[int, typer.Option(help="The port to listen on.")] = 11112,
    peer: Annotated[
        list[str] | None, typer.Option(metavar="AE@HOST:PORT", help="Sends images and receives reports.")
    ] = None,
    source: Annotated[list[str] | None, typer.Option(metavar="AE@HOST", help="Only sends images.")] = None,
    watch: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="A directory to which a device exports files.")
    ] = None,
    hl7: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="A health record that receives HL7 v2 results.")
    ] = None,
    fhir: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The base URL of a FHIR R4 server that receives results."),
    ] = None,
    demonstration: Annotated[
        bool, typer.Option("--demonstration", help="Allow models trained on phantoms. Never for patients.")
    ] = False,
) -> None:
    """Create a home, or configure the one that `quickstart` created.

    Example: ophtha --home /var/lib/ophtha init --peer PACS@pacs.example.org:104
    """
    from ophtha_daemon.store.home import SETTINGS_FILE, Home

    values = {
        "site": {"demonstration": True} if demonstration else {},
        "listener": {"ae_title": ae_title, "port": port},
        "peers": [_parse_address(text, _PEER_PATTERN, "--peer AE@HOST:PORT") for text in peer or []],
        "sources": [_parse_address(text, _SOURCE_PATTERN, "--source AE@HOST") for text in source or []],
        "hl7": [] if hl7 is None else [_parse_address(hl7, _ADDRESS_PATTERN, "--hl7 HOST:PORT")],
        "fhir": [] if fhir is None else [{"url": fhir.strip()}],
        "watch": [{"directory": str(directory.absolute())} for directory in watch or []],
    }
    home = Home.create(get_home_directory(context), values)
    settings = home.settings
    senders = [f"{sender.ae_title}@{sender.host}" for sender in (*settings.peers, *settings.sources)]
    print(f"Settings: {home.directory / SETTINGS_FILE}")
    print(f"Ophtha will listen as {settings.listener.ae_title} on port {settings.listener.port}.")
    print(f"Images are accepted from: {', '.join(senders) or 'no one yet; add a peer to the settings'}")
    for entry in settings.watch:
        print(f"Files are read from: {entry.directory}/{entry.pattern}/")
    print(f"Reports go to: {', '.join(map(str, settings.peers)) or 'no one yet; add a peer to the settings'}")
    if records := settings.record_destinations:
        print(f"Results go to: {', '.join(map(str, records))}")
    print("Next: `ophtha serve`. Exams wait for an active model (`ophtha quickstart`, `ophtha train`).")


def _parse_address(text: str, pattern: str, syntax: str) -> dict[str, Any]:
    if not (match := re.fullmatch(pattern, text.strip())):
        raise OphthaError(f'"{text}" is not in the form {syntax}.')
    return {name: int(value) if name == "port" else value for name, value in match.groupdict().items()}

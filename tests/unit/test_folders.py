import os
from pathlib import Path

import pytest

from strop.core.agent import snapshot
from strop.core.agent.snapshot import File
from strop.errors import InputError, TooLargeError
from strop.folders import read_folder, write_folder

KEY = "-----BEGIN PRIVATE KEY-----\nnot a real one\n"


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    put(tmp_path / "agent", {"strop.toml": ""})
    return tmp_path / "agent"


def put(folder: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_what_is_written_is_read_back(tmp_path: Path) -> None:
    files = {"strop.toml": File(b"a\r\n"), "bin/run": File(b"#!/bin/sh", executable=True), "é/x": File(b"\0")}
    write_folder(tmp_path / "new" / "agent", files)
    assert read_folder(tmp_path / "new" / "agent") == files


def test_gitignore_files_apply_as_in_git(folder: Path) -> None:
    put(
        folder,
        {".gitignore": "\ufeff*.log\r\n/top\r\nout/\r\n!out/kept\r\n!\r\n", "sub/.gitignore": "!a.log\n/b"},
    )
    put(
        folder,
        dict.fromkeys(["a.log", "top", "b", "out/kept", "sub/a.log", "sub/c.log", "sub/top", "sub/b"], ""),
    )
    assert set(read_folder(folder)) == {
        "strop.toml",
        ".gitignore",
        "b",
        "sub/.gitignore",
        "sub/a.log",
        "sub/top",
    }


@pytest.mark.parametrize(
    "name",
    [
        *(".git/config", "a/__pycache__/b.pyc", ".venv/x", "py311/pyvenv.cfg", "node_modules/x/y.js"),
        *(".mypy_cache/x", ".DS_Store", ".agent.py.swp", "agent.py~", "#agent.py#"),
        *(".env", "config/.env.local", "id_ed25519"),
    ],
)
def test_clutter_and_secrets_never_enter(folder: Path, name: str) -> None:
    put(folder, {name: "", ".gitignore": "!*"})
    assert set(read_folder(folder)) == {"strop.toml", ".gitignore"}


def test_a_private_key_is_told_by_its_content(folder: Path) -> None:
    certificate = "-----BEGIN CERTIFICATE-----\n"
    put(folder, {"deploy": KEY, "both.pem": certificate + KEY, "cloud.json": f'{{"private_key": "{KEY}"}}'})
    put(folder, {"ca.pem": certificate, "answers.key": "1 a", "notes.md": f"Never paste {KEY}"})
    assert set(read_folder(folder)) == {"strop.toml", "ca.pem", "answers.key", "notes.md"}


def test_links_and_pipes_are_refused_unless_ignored(folder: Path) -> None:
    (folder / "data").symlink_to(folder.parent)
    os.mkfifo(folder / "pipe")
    with pytest.raises(InputError, match="data is a symbolic link"):
        read_folder(folder)
    put(folder, {".gitignore": "data/"})
    with pytest.raises(InputError, match="pipe is a socket, pipe or device"):
        read_folder(folder)
    put(folder, {".gitignore": "data/\npipe"})
    assert set(read_folder(folder)) == {"strop.toml", ".gitignore"}


def test_reading_stops_at_the_first_file_past_a_limit(folder: Path) -> None:
    with (folder / "big").open("wb") as file:
        file.truncate(snapshot.MAX_FILE_BYTES + 1)
    os.mkfifo(folder / "later")
    with pytest.raises(TooLargeError, match="big is larger"):
        read_folder(folder)


@pytest.mark.parametrize(
    ("name", "message"), [("nowhere", "no folder"), ("agent/strop.toml", "is a file"), (".", "`strop init")]
)
def test_what_is_no_agent_is_explained(folder: Path, name: str, message: str) -> None:
    with pytest.raises(InputError, match=message):
        read_folder(folder.parent / name)


def test_an_ignored_manifest_is_explained(folder: Path) -> None:
    put(folder, {".gitignore": "*.toml"})
    with pytest.raises(InputError, match=r"\.gitignore leaves out strop\.toml"):
        read_folder(folder)


def test_an_unreadable_file_is_named(folder: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    def denied(path: Path) -> bytes:  # permissions would not stop root
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr(Path, "read_bytes", denied)
    with pytest.raises(InputError, match=r"strop\.toml cannot be read: Permission denied"):
        read_folder(folder)


def test_other_content_is_overwritten_only_on_request(folder: Path) -> None:
    put(folder, {"z": "mine", "notes": "mine"})
    before = read_folder(folder)
    files = {"a": File(b"new"), "strop.toml": File(b""), "z": File(b"new")}
    with pytest.raises(InputError, match=r"would overwrite z in .*--force"):
        write_folder(folder, files)
    assert read_folder(folder) == before
    write_folder(folder, files, overwrite=True)
    assert read_folder(folder) == files | {"notes": File(b"mine")}


def test_an_overwritten_private_file_stays_private(folder: Path) -> None:
    (folder / "strop.toml").chmod(0o600)
    write_folder(folder, {"strop.toml": File(b"new")}, overwrite=True)
    assert (folder / "strop.toml").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["link", "linked/x", "dangling", "../outside/x", "strop.toml/x", "sub"])
def test_even_overwriting_keeps_to_plain_files_inside(folder: Path, name: str) -> None:
    outside = folder.parent / "outside"
    put(outside, {"x": "theirs"})
    (folder / "link").symlink_to(outside / "x")
    (folder / "linked").symlink_to(outside)
    (folder / "dangling").symlink_to(outside / "y")
    (folder / "sub").mkdir()
    with pytest.raises(InputError):
        write_folder(folder, {"a": File(b""), name: File(b"new")}, overwrite=True)
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"x": "theirs"}
    assert not (folder / "a").exists()

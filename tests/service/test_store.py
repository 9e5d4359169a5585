import contextlib
import itertools
import os
import resource
import subprocess
import sys

import pytest

from opmill.faults import Conflict
from opmill.settings import Settings
from opmill.store import changes
from opmill.store.catalog import Catalog
from opmill.store.manifest import read_manifest
from opmill_ops.errors import Invalid, LimitExceeded, NotFound

# Forks a child for each file-system call of a change, which kills itself at that call.
KILL_AT_EACH_CALL = """
import itertools, os, shutil, signal, sys
from pathlib import Path
from tests.service.test_store import CHANGES, Settings, store

root, change = Path(sys.argv[1]), CHANGES[sys.argv[2]]
for fatal in itertools.count():
    settings = Settings(models_dir=root / str(fatal))
    for content in (b"one", b"two"):
        store(settings, "old", content, {"w.bin": content})
    if not (pid := os.fork()):
        calls = itertools.count()
        def audit(event, arguments):
            if event.startswith(("open", "os.", "fcntl.")) and next(calls) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(audit)
        change(settings)
        os._exit(0)
    if os.waitpid(pid, 0)[1] != signal.SIGKILL:
        break
"""
OLD = {("old", 1): b"one", ("old", 2): b"two"}
CHANGES = {
    "add": lambda settings: store(settings, "new", b"new", {"w.bin": b"new"}),
    "replace": lambda settings: store(settings, "old", b"new", {"w.bin": b"new"}),
    "delete": lambda settings: changes.delete(settings.models_dir, "old"),
    "delete_version": lambda settings: changes.delete(settings.models_dir, "old", 2),
}


def store(settings, name, content, files=()):
    with contextlib.closing(changes.stage(settings, name)) as upload:
        for part, data in [(None, content), *dict(files).items()]:
            upload.begin(part)
            upload.write(data)
        upload.seal("model.onnx", {}, ())
        return changes.commit(settings, upload)


def contents(root):
    """Every version's model file, once its checksums have passed."""
    catalog, found = Catalog(root), {}
    for name in catalog.names():
        assert catalog.versions(name)
        for version in catalog.versions(name):
            folder = catalog.resolve(name, version).folder
            read_manifest(folder).verify(folder)
            found[name, version] = (folder / "model.onnx").read_bytes()
    return found


def leftovers(root):
    return [path.name for path in (root / ".opmill").iterdir() if path.name != "lock"]


@pytest.fixture
def settings(tmp_path):
    return Settings(models_dir=tmp_path / "store")


@pytest.mark.parametrize(
    ("change", "new"),
    [
        ("add", OLD | {("new", 1): b"new"}),
        ("replace", OLD | {("old", 3): b"new"}),
        ("delete", {}),
        ("delete_version", {("old", 1): b"one"}),
    ],
)
def test_a_kill_at_any_moment_leaves_the_old_state_or_the_new(tmp_path, change, new, pytestconfig):
    command = [sys.executable, "-c", KILL_AT_EACH_CALL, tmp_path, change]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath)
    roots = sorted(tmp_path.iterdir(), key=lambda root: int(root.name))
    assert len(roots) > 10
    assert [state for state, _ in itertools.groupby(map(contents, roots))] == [OLD, new]
    for root in roots:
        changes.sweep(root)
        assert leftovers(root) == []


@pytest.mark.parametrize(("room", "size"), [(4096, 100_000), (4096, 5000), (50, 10)])
def test_a_full_disk_changes_nothing(settings, room, size):
    """The write fails at once, when the file is closed, or on the manifest."""
    store(settings, "old", b"one")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(LimitExceeded) as raised:
            store(settings, "old", bytes(size))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.code == "disk_full"
    assert contents(settings.models_dir) == {("old", 1): b"one"}
    assert leftovers(settings.models_dir) == []


def test_an_upload_under_way_survives_another_replicas_sweep(settings):
    with contextlib.closing(changes.stage(settings, "slow")) as upload:
        upload.begin()
        upload.write(b"slow")
        store(settings, "quick", b"quick")
        changes.sweep(settings.models_dir)
        upload.seal("model.onnx", {}, ())
        changes.commit(settings, upload)
    assert contents(settings.models_dir) == {("quick", 1): b"quick", ("slow", 1): b"slow"}


@pytest.mark.parametrize(
    "name", ["", ".", "..", "a/b", "a\\b", "../a", ".opmill", "a\0", "a\n", "é", "a" * 129]
)
def test_bad_model_names_are_refused_everywhere(settings, name):
    with pytest.raises(Invalid):
        store(settings, name, b"")
    with pytest.raises(Invalid):
        changes.delete(settings.models_dir, name)
    with pytest.raises(Invalid):
        Catalog(settings.models_dir).resolve(name)
    assert not settings.models_dir.exists()


def test_names_must_differ_in_more_than_case(settings):
    store(settings, "Bert", b"one")
    with pytest.raises(Conflict, match="'Bert'"):
        store(settings, "bert", b"two")
    with pytest.raises(NotFound, match="Did you mean 'Bert'"):
        changes.delete(settings.models_dir, "bert")
    assert contents(settings.models_dir) == {("Bert", 1): b"one"}


@pytest.mark.parametrize(
    "names",
    [
        *([name] for name in ("../w", "a/../../w", "", ".", "w\0", "w" * 300, "\ud800")),
        *([name] for name in ("MODEL.onnx", "./opmill.json", "model.onnx/w")),
        ["w", "W"],
        ["w", "./w"],
        ["w", "w/x"],
        ["w/x", "w"],
        ["\u00e9", "e\u0301"],
    ],
    ids=ascii,
)
def test_bad_file_names_are_refused(settings, names):
    with pytest.raises(Invalid):
        store(settings, "model", b"", dict.fromkeys(names, b""))
    assert contents(settings.models_dir) == {}


def test_an_absolute_file_name_is_refused(settings, tmp_path):
    with pytest.raises(Invalid):
        store(settings, "model", b"", {str(tmp_path / "outside"): b""})
    assert not (tmp_path / "outside").exists()


@pytest.mark.parametrize(
    ("limit", "value"),
    [("max_model_bytes", 1500), ("max_store_bytes", 2500), ("max_model_files", 1)],
)
def test_size_limits(settings, limit, value):
    settings = settings.model_copy(update={limit: value})
    store(settings, "first", bytes(1000))
    with pytest.raises(LimitExceeded, match=limit):
        store(settings, "second", bytes(1000), {"w": bytes(1000)})
    assert list(contents(settings.models_dir)) == [("first", 1)]


def test_a_newer_format_is_named_and_left_alone(settings):
    store(settings, "future", b"")
    (settings.models_dir / "future/1/opmill.json").write_text('{"format": 2}')
    with pytest.raises(Conflict, match="Upgrade opmill"):
        Catalog(settings.models_dir).resolve("future")


def test_a_read_only_store_says_so(settings, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    store(settings, "old", b"one")
    monkeypatch.setattr(os, "rename", refuse)  # file modes don't stop root
    for change in CHANGES["add"], CHANGES["delete"]:
        with pytest.raises(Conflict, match="read-only"):
            change(settings)
    assert contents(settings.models_dir) == {("old", 1): b"one"}

"""Installs outside the checkout, as docs/deployment.md gives them. They use the package index."""

import os
import plistlib
import re
import shutil
import subprocess
import sys

import pytest

from tests.service.server import running_server
from tests.service.wire import model_file

UV = os.environ.get("UV") or shutil.which("uv")
pytestmark = pytest.mark.skipif(not UV, reason="needs uv")


def run(*command, cwd, stdin=None, **variables):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"UV_PYTHON_DOWNLOADS": "never", **variables}
    done = subprocess.run(command, cwd=cwd, env=env, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install(source, home):
    places = {"UV_TOOL_DIR": str(home / "tools"), "UV_TOOL_BIN_DIR": str(home / ".local/bin")}
    run(UV, "tool", "install", "--python", sys.executable, source, cwd=home, **places)


def check_it_serves(command, home):
    outside = ["env", "-u", "PYTHONPATH", "-u", "PYTHONDONTWRITEBYTECODE", f"HOME={home}"]
    with running_server(home, [*outside, *command]) as server:
        http = server.client
        negate = model_file("(float[n] x) => (float[n] y) { y = Neg(x) }")
        assert http.put("/v1/models/negate", content=negate).is_success
        reply = http.post("/v1/models/negate/run", json={"inputs": {"x": [1, -2]}})
        assert reply.json()["outputs"]["y"]["data"] == [-1, 2]
        assert http.get("/docs/swagger-ui.css").is_success
    assert server.process.returncode == 0


def test_a_wheel_serves_through_the_launchd_agents_command(tmp_path, pytestconfig):
    run(UV, "build", "--wheel", "--out-dir", tmp_path, cwd=pytestconfig.rootpath)
    install(next(tmp_path.glob("*.whl")), tmp_path)
    agent = plistlib.loads((pytestconfig.rootpath / "deploy/opmill.plist").read_bytes())
    (tmp_path / "Library/Logs").mkdir(parents=True)
    check_it_serves(agent["ProgramArguments"], tmp_path)
    assert "Serving on" in (tmp_path / "Library/Logs/opmill.log").read_text()

    (installed,) = tmp_path.glob("tools/opmill/lib/*/site-packages")
    assert (installed / "opmill_ops/conformance_failures.txt").is_file()  # for `opmill doctor`
    command = ["env", "-u", "PYTHONPATH", tmp_path / ".local/bin/opmill", "ray"]
    assert "`ray` extra" in subprocess.run(command, capture_output=True, text=True).stderr


def test_a_git_url_serves(tmp_path, pytestconfig):
    """The repository is a new one, so that it has the checkout's uncommitted changes too."""
    repository = tmp_path / "opmill.git"
    run("git", "init", "--bare", repository, cwd=tmp_path)
    git = ["git", f"--git-dir={repository}", "--work-tree=.", "-c", "commit.gpgsign=false"]
    git += ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    run(*git, "add", "pyproject.toml", "README.md", "ops", "service", cwd=pytestconfig.rootpath)
    run(*git, "commit", "--no-verify", "-m", "Add opmill", cwd=pytestconfig.rootpath)
    install(f"git+{repository.as_uri()}", tmp_path)
    check_it_serves([tmp_path / ".local/bin/opmill", "serve"], tmp_path)


def mlx_packages(folder, requirements, platform, python, *options):
    """Those among the requirements' resolution, in which every package must have a wheel."""
    command = [UV, "pip", "compile", "-", "--only-binary=:all:", "--no-binary=opmill", *options]
    command += ["--python-platform", platform, "--python-version", python]
    pins = run(*command, cwd=folder, stdin=requirements, MACOSX_DEPLOYMENT_TARGET="14.0")
    return set(re.findall(r"^(mlx[\w-]*)==", pins, re.MULTILINE))


def test_what_uv_run_picks_has_wheels_for_apple_silicon(tmp_path, pytestconfig):
    for name in ("pyproject.toml", "README.md", "service/opmill/__init__.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(pytestconfig.rootpath / name, tmp_path / name)
    export = [UV, "export", "--group=dev", "--all-extras", "--no-hashes", "--no-emit-project"]
    pins = run(*export, "--python", sys.executable, cwd=tmp_path)
    for python in ("3.11", "3.12", "3.13", "3.14"):
        # Offline, so that a release in between can't change what the index lists.
        options = ("--no-deps", "--offline")
        found = mlx_packages(tmp_path, pins, "aarch64-apple-darwin", python, *options)
        assert found == {"mlx", "mlx-metal"}


def test_the_nvidia_install_has_one_mlx_library(pytestconfig):
    root, excludes = pytestconfig.rootpath, "--excludes=deploy/cuda-excludes.txt"
    found = mlx_packages(root, ".[cuda]", "x86_64-manylinux_2_35", "3.13", excludes)
    assert found == {"mlx", "mlx-cuda-13"}

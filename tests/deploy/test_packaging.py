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
    with running_server(home, ["env", "-u", "PYTHONPATH", f"HOME={home}", *command]) as server:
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


def resolve(root, requirement, platform, python, *options):
    """The names of the packages, all of which have wheels."""
    command = [UV, "pip", "compile", "-", "--only-binary=:all:", "--no-binary=opmill", *options]
    command += ["--python-platform", platform, "--python-version", python]
    pins = run(*command, cwd=root, stdin=requirement, MACOSX_DEPLOYMENT_TARGET="14.0")
    return set(re.findall(r"^([\w-]+)==", pins, re.MULTILINE))


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13", "3.14"])
def test_everything_resolves_for_apple_silicon(pytestconfig, python):
    root = pytestconfig.rootpath
    names = resolve(root, ".[otel,ray]", "aarch64-apple-darwin", python, "--group=dev")
    assert {name for name in names if name.startswith("mlx")} == {"mlx", "mlx-metal"}


def test_the_nvidia_install_has_one_mlx_library(pytestconfig):
    root, excludes = pytestconfig.rootpath, "--excludes=deploy/cuda-excludes.txt"
    names = resolve(root, ".[cuda]", "x86_64-manylinux_2_35", "3.13", excludes)
    assert {name for name in names if name.startswith("mlx")} == {"mlx", "mlx-cuda-13"}

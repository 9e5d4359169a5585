"""What docs/api.md and docs/operations.md show is what a server does."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize(
    "script", re.findall(r"```sh\n(.*?)```", (DOCS / "api.md").read_text(), re.DOTALL)
)
def test_the_commands_work_as_pasted(server, tmp_path, script):
    script = script.replace("localhost:8000", server.url).replace("curl ", "curl -f --noproxy '*' ")
    done = subprocess.run(["sh", "-ec", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert '"outputs"' in done.stdout
    assert '"error"' not in done.stdout


def test_every_metric_is_listed(client):
    listed = re.findall(r"`(opmill_\w+)`", (DOCS / "operations.md").read_text())
    assert set(listed) == set(re.findall(r"# TYPE (\w+)", client.get("/metrics").text))

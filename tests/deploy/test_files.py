"""The deployment files, which no test can run, name only what the service has."""

import re

from opmill.settings import Settings


def text_of_all(root):
    paths = [root / "Dockerfile", *root.glob("deploy/**/*.*"), *root.glob(".github/**/*.yml")]
    return "\n".join(path.read_text("utf-8") for path in paths)


def test_their_variables_are_settings(pytestconfig):
    names = set(re.findall(r"OPMILL_(\w+)", text_of_all(pytestconfig.rootpath)))
    assert names
    assert names <= {name.upper() for name in Settings.model_fields}

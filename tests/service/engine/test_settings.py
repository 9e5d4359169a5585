import re

import pytest
from pydantic import ValidationError
from pydantic_core import PydanticUndefined

from opmill.settings import Settings


def shown(name, default):
    if default in (None, (), PydanticUndefined):
        return ""
    if name.endswith("_bytes"):
        return f"`{default >> 30}GiB`" if default >= 1 << 30 else f"`{default >> 20}MiB`"
    return f"`{str(default).lower()}`"


def test_the_docs_list_every_setting(pytestconfig):
    page = (pytestconfig.rootpath / "docs/settings.md").read_text("utf-8")
    expected = [
        f"| `OPMILL_{name.upper()}` | {shown(name, field.default)} | {field.description} |"
        for name, field in Settings.model_fields.items()
    ]
    assert re.findall(r"^\| `OPMILL_.*", page, re.MULTILINE) == expected


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("max_body_bytes", "2 MiB", 2 << 20),
        ("max_body_bytes", "1000", 1000),
        (
            "cors_origins",
            "https://a.example, https://b.example",
            ("https://a.example", "https://b.example"),
        ),
        ("allowed_hosts", '["a.example", "[::1]"]', ("a.example", "[::1]")),
        ("allowed_hosts", "[::1]", ("[::1]",)),
        ("log_level", "DEBUG", "debug"),
        ("api_key", "", None),
    ],
)
def test_variables_as_people_write_them(monkeypatch, name, text, value):
    monkeypatch.setenv(f"OPMILL_{name.upper()}", text)
    assert getattr(Settings(), name) == value


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_only_loopback_goes_without_a_key(host):
    with pytest.raises(ValidationError, match="OPMILL_API_KEY"):
        Settings(host=host)
    assert not Settings(host=host, api_key="key").is_loopback
    assert not Settings(host=host, allow_no_key=True).is_loopback


@pytest.mark.parametrize(
    "keys", [{"run_key": "s3cret"}, {"run_key": "s3cret", "api_key": "s3cret"}]
)
def test_a_run_key_needs_another_key_and_neither_is_shown(keys):
    with pytest.raises(ValidationError) as raised:
        Settings(**keys)
    assert "s3cret" not in f"{raised.value} {Settings(api_key='s3cret')!r}"

"""Runs a Markdown page's examples from the top down, as a reader would paste them.

The words after a block's opening fence say what becomes of it:

- `sh` and `python` run. A page's Python blocks share their variables.
- `output` is what the block before it prints. JSON may leave fields out, and text may have `...`.
- `downloads` needs Hugging Face, so with HF_HUB_OFFLINE=1 the page ends there.
- `makes=NAME` is slow, and makes that folder of the zoo. The zoo's stands in for it, unless
  OPMILL_TEST_ALL_MODELS is set.
- Any other block, such as `text`, is only shown.
"""

import doctest
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from tests.models.zoo import ZOO

ROOT = Path(__file__).parents[2]
_FENCED = re.compile(r"^```(\w+)([^\n]*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
_DIFFERS_EACH_TIME = {"timing", "ms", "device", "peak_memory_bytes", "request_id"}
_SHELL = f"""
opmill() {{ {shlex.quote(sys.executable)} -m opmill "$@"; }}
uv() {{ test "$1" = run; shift; "$@"; }}
curl() {{ command curl --noproxy '*' $CURL_FAILS "$@"; }}
"""


class Block(NamedTuple):
    language: str
    words: list[str]
    text: str


def blocks_of(page):
    found = _FENCED.findall((ROOT / page).read_text("utf-8"))
    return [Block(language, words.split(), text) for language, words, text in found]


def run_page(page, server, folder):
    """Check each example in `folder`, and return the Python blocks' variables."""
    blocks, variables, ran = blocks_of(page), {}, 0
    with chdir(folder), mock.patch.dict(os.environ, OPMILL_URL=server.url):
        os.environ.pop("OPMILL_API_KEY", None)
        for block, following in zip(blocks, [*blocks[1:], None], strict=True):
            if block.language not in ("sh", "python"):
                assert not (following and "output" in following.words), "Nothing prints it."
                continue
            if "downloads" in block.words and os.environ.get("HF_HUB_OFFLINE") == "1":
                pytest.skip(f"The rest of {page} needs a download.")
            if _take_from_zoo(block, folder):
                continue
            shown = following if following and "output" in following.words else None
            code = block.text.replace("localhost:8000", f"127.0.0.1:{server.port}")
            if block.language == "sh":
                printed = _run_shell(code, may_be_refused=bool(shown and '"status"' in shown.text))
            else:
                with redirect_stdout(io.StringIO()) as captured:
                    exec(compile(code, page, "exec"), variables)
                printed = captured.getvalue()
            if shown:
                _assert_shown(shown, printed)
            ran += 1
    assert ran, f"{page} has no examples."
    return variables


def _take_from_zoo(block, folder):
    names = [word.removeprefix("makes=") for word in block.words if word.startswith("makes=")]
    if not names or os.environ.get("OPMILL_TEST_ALL_MODELS"):
        return False
    for name in names:
        shutil.copytree(ZOO[name].path.parent, folder / name)
    return True


def _run_shell(code, may_be_refused):
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    env = os.environ | {"CURL_FAILS": "" if may_be_refused else "--fail"}
    done = subprocess.run(["sh", "-ec", _SHELL + code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"{code}\n{done.stderr}"
    # A batch or a stream fails with status 200.
    assert may_be_refused or '"error"' not in done.stdout, done.stdout
    return done.stdout


def _assert_shown(shown, printed):
    if shown.language == "json":
        wanted = _json_values(shown.text)
        _assert_within(wanted, _json_values(printed)[-len(wanted) :])
    else:
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert doctest.OutputChecker().check_output(shown.text, printed, flags), printed


def _json_values(text):
    values = []
    while text := text.lstrip():
        value, end = json.JSONDecoder().raw_decode(text)
        values.append(value)
        text = text[end:]
    return values


def _assert_within(shown, actual):
    if isinstance(shown, dict):
        assert shown.keys() <= actual.keys()
        for key in shown.keys() - _DIFFERS_EACH_TIME:
            _assert_within(shown[key], actual[key])
    elif isinstance(shown, list):
        for pair in zip(shown, actual, strict=True):
            _assert_within(*pair)
    else:
        assert actual == (pytest.approx(shown, rel=1e-5) if isinstance(shown, float) else shown)

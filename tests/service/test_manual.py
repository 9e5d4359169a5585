"""What the README and the docs show is what a server does."""

import re
import shutil
from importlib.resources import files

import numpy as np
import pytest

from opmill import catalog
from tests.models.samples import SENTENCES
from tests.service.manual import ROOT, run_page

# Those with a test of their own below are not listed.
PAGES = [
    "README.md",
    "docs/api.md",
    "docs/cli.md",
    "docs/gradients.md",
    "docs/quantization.md",
    "docs/triton.md",
]


@pytest.fixture(scope="module")
def own_server(start_server):
    return start_server()


@pytest.fixture
def follow(own_server, tmp_path):
    """Runs a page's examples, and leaves the store empty for the next page."""
    yield lambda page: run_page(page, own_server, tmp_path)
    models = own_server.client.get("/v1/models").json()["models"]
    for model in sorted(models, key=lambda model: not model.get("needs")):
        own_server.client.delete(f"/v1/models/{model['name']}").raise_for_status()


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_work_as_pasted(follow, page):
    follow(page)


def test_the_clients_examples_with_a_real_photo(follow, tmp_path):
    shutil.copyfile(files("sklearn") / "datasets/images/china.jpg", tmp_path / "photo.jpg")
    follow("docs/client.md")


def test_the_pipelines_give_sentence_transformers_vectors(follow):
    embed = follow("docs/pipelines.md")["embed"]
    from sentence_transformers import SentenceTransformer

    reference = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    for sentences in (list(SENTENCES[:4]), [" ".join(SENTENCES * 3)]):
        np.testing.assert_allclose(embed(sentences), reference.encode(sentences), atol=1e-5)


def test_the_table_of_ops_is_current():
    is_current = (ROOT / "docs/ops.md").read_text("utf-8") == catalog.op_page()
    assert is_current, "Run: python -m opmill.catalog > docs/ops.md"


def test_every_metric_is_listed(own_server):
    listed = re.findall(r"`(opmill_\w+)`", (ROOT / "docs/operations.md").read_text("utf-8"))
    served = re.findall(r"# TYPE (\w+)", own_server.client.get("/metrics").text)
    assert set(listed) == set(served)


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}

    broken = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken

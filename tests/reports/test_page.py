"""`compare --html`, as a real browser shows it."""

import html
import re
import shutil

from accuracy_kit.reports import pictures
from accuracy_kit.verdicts import compare
from browser import rendered
from program import SMOKE_BASELINE, find, kit, variant

HOSTILE = "</script><img src=x onerror=document.title='ran'>\x1b[2J|**x**"
# What a user does: filter the map, and point at a cell.
PROBE = """<script>
const search = find("#spread input"), canvas = find("#spread canvas");
document.body.dataset.before = find("#spread output").textContent;
search.value = "layer.9999."; find("#spread").oninput();
const zoom = canvas.clientWidth / canvas.width;
canvas.onmousemove({ offsetX: 1000 * zoom, offsetY: 14 * zoom });
document.body.dataset.pixel = canvas.getContext("2d").getImageData(1000, 14, 1, 1).data.join();
</script>"""


def nudge(rows):
    tokens = find(rows, 2, "token_loss")
    tokens["values"][3] *= 1 + 2**-22
    tokens["digest"] = find(rows, 2, "loss")["digest"] = "0" * 32
    find(rows, 2, "input")["name"] = HOSTILE


def test_the_page_has_its_parts_and_names_stay_text(baseline, tmp_path):
    run = variant(baseline, tmp_path / "run", nudge, profile=baseline.metadata.profile | {"seed": HOSTILE})
    text = kit("compare", "run", SMOKE_BASELINE, "--html", "page.html", cwd=tmp_path, expect=1).stdout
    markdown = kit("compare", "run", SMOKE_BASELINE, "--format", "markdown", cwd=tmp_path, expect=1).stdout
    assert "\x1b" not in text + markdown
    assert r"\</script\>\<img" in markdown
    (_, cells), *others = pictures.token_distances(compare(run, baseline).differences)["steps"]["step 2"]["rows"]
    assert (cells[:5], {level for _, row in others for level in row}) == ("11131", {"1"})
    page = rendered(tmp_path / "page.html")
    assert "<title>DIVERGED" in page
    assert ("<img" in page, page.count(html.escape(HOSTILE[:20], quote=False))) == (False, 3)
    assert (page.count("<svg"), "://" in page) == (6, False)
    assert re.findall(r'(\w+)" hidden=""', page) == ["noise", "errors"]


def test_it_stays_usable_with_ten_thousand_tensors(baseline, tmp_path):
    def many(changed):
        def rows(old):
            row = find(old, 1, "weight")
            return [
                row
                | {"step": step, "name": f"layer.{n}.weight"}
                | ({"digest": "0", "norm": 1e9} if n >= changed and step == 3 else {})
                for step in (1, 2, 3)
                for n in range(10_000)
            ]

        return rows

    for name, changed in (("run", 9000), ("reference", 10_000)):
        variant(baseline, tmp_path / name, many(changed), steps=3)
    kit("compare", "run", "reference", "--html", "page.html", cwd=tmp_path, expect=1)
    assert (tmp_path / "page.html").stat().st_size < 1e6
    page = rendered(tmp_path / "page.html", PROBE)
    assert 'data-before="1,000 of 10,000 rows differ' in page
    assert "layer.9999.weight, step 3: more" in page
    assert 'data-pixel="118,18,58,255"' in page


def test_no_verdict_replaces_an_old_page_but_no_other_file(tmp_path):
    shutil.copy(SMOKE_BASELINE, tmp_path / "copy.parquet")
    kit("compare", "copy.parquet", SMOKE_BASELINE, "--html", "page.html", cwd=tmp_path)
    kit("compare", "missing", "--html", "page.html", cwd=tmp_path, expect=2)
    assert "NO-VERDICT" in (tmp_path / "page.html").read_text()
    (tmp_path / "model.pt").write_text("precious")
    kit("compare", "copy.parquet", SMOKE_BASELINE, "--html", "model.pt", cwd=tmp_path, expect=2)
    assert (tmp_path / "model.pt").read_text() == "precious"

"""The page that `phalanx plan --out` writes."""

import json
from html.parser import HTMLParser

from support.command import phalanx
from support.models import write_config


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_shows_the_plan_and_keeps_names_as_text(tmp_path):
    name = "<script>alert(1)<br>{{ 6 * 7 }}"
    model, out = write_config(tmp_path / name, "mixtral"), tmp_path / "new" / "plan.html"
    words = ["--gpus", 12, "--gpus-per-node", 4, "--global-batch", 24, "--layout", "tp=2,pp=2,ep=3"]
    (costed,) = json.loads(phalanx("plan", model, *words, "--out", out, "--json").stdout)["plans"]
    page = Page(out.read_text())

    assert name in page.text and costed["run_file"] in page.text
    assert not [tag for tag, attributes in page.tags if tag == "script" or {"src", "href"} & attributes.keys()]
    parts = {
        attributes["title"].partition(":")[0] for tag, attributes in page.tags if tag == "div" and "title" in attributes
    }
    assert parts >= {"parameters", "activations", next(iter(costed["time_seconds"]))}

    squares = [attributes for tag, attributes in page.tags if tag == "b" and "title" in attributes]
    assert len(squares) == 4 * 12 and squares[9]["title"] == "rank 9: pp 1, dp 1, tp 1, ep 0"
    outlined = [index % 12 for index, square in enumerate(squares) if square.get("class") == "partner"]
    assert outlined == [0, 6, 0, 2, 4, 0, 1, 0, 1, 2]  # Rank 0's pp, dp, tp and ep groups.

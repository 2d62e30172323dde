"""The `accuracy` fixture. pytest loads this in every project, so it imports nothing until a test asks for it."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from accuracy_kit.cli.pytest_fixture import AccuracyFixture


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("accuracy-kit")
    group.addoption("--accuracy-bless", metavar="REASON", help="Make the runs of the selected tests their baselines.")
    group.addoption("--accuracy-baselines", metavar="DIR", help="The baselines. The default is baselines/ in the root.")
    group.addoption("--accuracy-strict", action="store_true", help="Fail a test whose record has unseen parts.")


@pytest.fixture
def accuracy(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator["AccuracyFixture"]:
    """`accuracy.audit("train.toml")`, `accuracy.check("smoke")`, or `with accuracy.recording(model, optimizer): ...`"""
    from accuracy_kit.baselines.check import Check
    from accuracy_kit.cli.pytest_fixture import AccuracyFixture

    config, given = request.config, request.config.getoption("--accuracy-baselines")
    baselines = config.invocation_params.dir / given if given else Path(config.rootpath, "baselines")
    name = request.node.nodeid.replace(".py::", ".").replace("::", ".").replace("/", ".")
    check = Check(baselines, strict=config.getoption("--accuracy-strict"))
    fixture = AccuracyFixture(name, check, tmp_path_factory.mktemp("accuracy"), config.getoption("--accuracy-bless"))
    yield fixture
    fixture.close()

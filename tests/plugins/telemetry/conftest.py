import functools

import pytest

import watching


@pytest.fixture(autouse=True)
def _no_receiver_of_the_developer(monkeypatch):
    watching.forget_the_developers_receiver(monkeypatch)


@pytest.fixture
def clock(monkeypatch):
    return watching.Clock(monkeypatch)


@pytest.fixture
def written():
    return watching.Written()


@pytest.fixture
def report(capsys):
    return functools.partial(watching.report, capsys)

import pytest


@pytest.fixture
def report(capfd):
    def show(text):
        with capfd.disabled():
            print(f"\n{text}")

    return show

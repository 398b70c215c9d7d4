import time

import pytest
from projects import Project


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path.resolve())
    yield made
    if made.processes():  # one that has just been killed takes a moment to go
        time.sleep(1)
    assert made.processes() == []

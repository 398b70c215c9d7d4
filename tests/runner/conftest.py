import pytest
from projects import Project


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path.resolve())
    yield made
    assert made.processes() == []

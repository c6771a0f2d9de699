from cri_shim.config import schema
from tests.unit.config import reference


def test_the_reference_is_current():
    is_current = reference.PAGE.read_text() == reference.render_page()
    assert is_current, "run: python -m tests.unit.config.reference"


def test_every_key_is_documented():
    assert [
        key.name for table in schema.list_tables() for key in table.keys if not key.description
    ] == []

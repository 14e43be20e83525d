from scripts.generate_schemas import FOLDER, documents


def test_the_generated_schemas_are_current():
    stored = {path.name: path.read_text() for path in FOLDER.iterdir()}
    assert stored == documents(), "run `make schemas`"

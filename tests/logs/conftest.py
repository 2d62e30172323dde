import itertools

import pytest

from written_logs import FORMATS, ROWS, text_of


@pytest.fixture
def log(tmp_path):
    numbers = itertools.count()

    def write(content, rows=ROWS):
        path = tmp_path / str(next(numbers))
        content = text_of(content, rows) if content in FORMATS else content
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write

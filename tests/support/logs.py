"""A `caplog` in place of pytest's, whose plugin is turned off.

In every test, that plugin gives handlers to each of torch's many loggers. This takes longer than
most tests do, and it turns on the compiler's structured tracing.
"""

import contextlib
import logging

import pytest


class Captured(logging.Handler):
    def __init__(self):
        super().__init__()
        self.records = []

    def emit(self, record):
        self.records.append(record)

    @property
    def messages(self):
        return [record.getMessage() for record in self.records]

    @property
    def text(self):
        return "\n".join(self.messages)

    @contextlib.contextmanager
    def at_level(self, level):
        before = logging.root.level
        logging.root.setLevel(level)
        try:
            yield
        finally:
            logging.root.setLevel(before)


@pytest.fixture
def caplog():
    logging.root.addHandler(captured := Captured())
    yield captured
    logging.root.removeHandler(captured)

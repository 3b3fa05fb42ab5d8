"""Which pairings of series, device and component run where."""

import pytest


def soak(*values, **options):
    """Parameters that only `make soak` runs."""
    return pytest.param(*values, marks=pytest.mark.soak, **options)

"""Keeps other libraries' warnings and log lines away from the user."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterator

from trt_quant.errors import TrtQuantWarning


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence third parties, unless the user has set the ``trt_quant`` logger to DEBUG."""
    if logging.getLogger("trt_quant").isEnabledFor(logging.DEBUG):
        yield
        return
    disabled_up_to = logging.root.manager.disable
    logging.disable(max(disabled_up_to, logging.ERROR))
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
    finally:
        logging.disable(disabled_up_to)
    for warning in caught:
        if issubclass(warning.category, TrtQuantWarning):
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)

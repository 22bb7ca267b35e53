"""Starting early is only a hint: the compile does the same work later, and raises any error then."""

import contextlib
import logging
from collections.abc import Iterator

log = logging.getLogger(__name__)


@contextlib.contextmanager
def only_a_hint() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.debug("cannot start early", exc_info=True)

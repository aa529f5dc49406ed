"""Compress the bulk of a page's data into pieces, which the browser unpacks only when it shows them."""

import base64
import json
import zlib
from collections.abc import Sequence
from typing import Any


def pack(value: Any) -> str:
    """Return `value` as `unpack` in base.js reads it. It must hold no NaN or infinity."""
    text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(zlib.compress(text.encode(), level=4)).decode()


def coarse_to_fine(steps: Sequence[int]) -> list[int]:
    """Order steps so that the first few, however many, include both ends and are spread over the whole run.

    >>> coarse_to_fine([1, 2, 3, 4, 5, 6, 7, 8, 9])
    [9, 1, 5, 3, 7, 2, 6, 4, 8]
    """
    places = sorted(range(len(steps) - 1), key=lambda place: f"{place:032b}"[::-1])
    return [*steps[-1:], *(steps[place] for place in places)]

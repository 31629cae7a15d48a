"""isolarm turns logs and metrics into a few explained alerts."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from isolarm.api import Detector


def detector(name: str, **options: Any) -> "Detector":
    """Create the registered detector `name` with `options`, ready for `fit` and `score`."""
    # Imported lazily to keep start-up fast for commands that load no plugin.
    from isolarm.api import Options
    from isolarm.registry import get_default_registry

    spec = get_default_registry().create_spec("detector", {"type": name, **options}, Options)
    return spec.create()

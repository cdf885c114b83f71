"""How the drop-ins for other libraries tune."""

import os


def drop_in_autotune() -> str:
    """A trainer's step should not stall for a tuning, unless GRPOJIT_AUTOTUNE asks for that."""
    return "default" if os.environ.get("GRPOJIT_AUTOTUNE") else "background"

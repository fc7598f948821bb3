from typing import Any

# Everything in this module is private so far.
def __getattr__(name: str) -> Any: ...

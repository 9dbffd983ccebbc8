"""How a result is shown in a notebook."""

import pprint


class Readable:
    """Lets a notebook show a long dataclass with a line for each field."""

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": pprint.pformat(self, width=100, sort_dicts=False)}

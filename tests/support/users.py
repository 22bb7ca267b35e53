"""Code that raycompile takes for a user's. That of the tests' own modules it does not."""

import sys
import textwrap
from types import ModuleType


def module(source, **names):
    sys.modules["user"] = made = ModuleType("user")
    vars(made).update(names)
    exec(textwrap.dedent(source), vars(made))
    return made

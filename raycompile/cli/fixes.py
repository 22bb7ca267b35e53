"""Advice for the user, by the error message. The first pattern that is found in the message wins."""

import re

_FIXES = {
    r"has no authentication": "Run `ray get-auth-token --generate`, copy ~/.ray/auth_token to each machine, "
    "and set RAY_AUTH_MODE=token for each `ray start` and for your program. If you trust all who can reach "
    "the cluster, set RAYCOMPILE_ALLOW_UNAUTHENTICATED=1 and RAY_AUTH_MODE=disabled instead.",
    r"nothing answers|could not be looked up": "Start the head with `RAY_AUTH_MODE=token ray start --head`, "
    "or correct RAYCOMPILE_ADDRESS or RAY_ADDRESS.",
    r"no cluster was started": "Run `RAY_AUTH_MODE=token ray start --head`, or name a cluster in "
    "RAYCOMPILE_ADDRESS.",
    r"address of a dashboard|is not host:port": "Set RAYCOMPILE_ADDRESS to HEAD:6379.",
    r"did not let us join": "Run `ray start --address=HEAD:6379` on this machine, or use ray://HEAD:10001. "
    "See that RAY_AUTH_MODE is token, and that ~/.ray/auth_token is the head's.",
    r"[Tt]oken": "Set RAY_AUTH_MODE as the cluster has it. Copy the head's ~/.ray/auth_token to this "
    "machine, or set RAY_AUTH_TOKEN.",
    r"Version mismatch": "Install the cluster's versions of Ray and Python here.",
    r"ray\[client\]": "Install the extra: pip install 'ray[client]'.",
    r"coordinator did not start": "See that the head has raycompile's dependencies, and read its Ray logs.",
    r"private Ray instance": "Free space in the temp folder, or set TMPDIR.",
    r"it has (torch|triton)": "Install this machine's torch and Triton wheels on that node.",
    r"it has architecture": "Add a node with this machine's kind of CPU.",
    r"it has (compiler|nvcc)": "Install the same compiler on that node, or set CXX here to one that it has.",
    r"it has (C library|standard headers|host compiler)": "Give that node this machine's system image.",
    r"it has Python": "Install the same Python on that node, with its headers (python3-dev).",
    r"it has content of": "Put the same files at that path on the node, or drop it from CPATH or "
    "LIBRARY_PATH.",
    r"No space left": "Free space in the temp folder of that node.",
    r"No module named|ModuleNotFoundError": "Install raycompile's dependencies on that node.",
}


def fix_for(cause: str) -> str:
    found = (text for pattern, text in _FIXES.items() if re.search(pattern, cause))
    return next(found, "See docs/troubleshooting.md, and Ray's logs on that machine.")

"""Work that starts early, mostly while Dynamo traces. A compile is correct without any of it."""

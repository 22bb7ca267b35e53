"""With ``background`` on: Dynamo's graph runs eagerly while graph actors compile it, and is then swapped.

No thread is started. The user's own calls, or ``raycompile.wait``, do this process's part of the compile.
"""

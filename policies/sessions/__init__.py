"""Sessions: conversations that come back for the context that their last turn left in a cache.

    table (which session?) -> pauses (when is it back?) -> worth (what does its context save?)
    -> residents (who holds room?) -> room (what would a prompt push out?) -> line (who waits?)

`roster.py` moves a session through its phases: for `keeper.py`, which follows this gateway's
requests, and for `notes.py`, which hears of the others'. docs/method.md has the method.
"""

"""Sessions: conversations that come back for the context that their last turn left in a cache.

    table (which session?) -> pauses (when is it back?) -> residents (what is its context worth?)
    -> room (what would a prompt push out?) -> line (who waits, and until when?)

`keeper.py` takes the events, and `notes.py` tells other gateways. docs/agents.md has the method.
"""

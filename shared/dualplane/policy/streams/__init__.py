"""Decisions about single streams: their rates, overload, readers, previews and bookmarks."""

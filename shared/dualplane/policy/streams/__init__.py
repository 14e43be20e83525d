"""Decisions about one stream or a few: their rates under overload, their readers, previews and bookmarks."""

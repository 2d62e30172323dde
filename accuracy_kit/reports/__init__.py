"""Lay a result out as text, Markdown, JSON or HTML. Nothing here prints."""

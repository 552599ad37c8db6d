"""Chats and completions to tokens with a loss mask."""

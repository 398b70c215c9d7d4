"""The user's code: files, frames, spans and syntax trees."""

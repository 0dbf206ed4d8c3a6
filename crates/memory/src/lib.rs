//! Sessions, Summaries, Knowledge and their job queue, in SQLite.

-- Times are milliseconds since 1970.

CREATE TABLE workspaces (
    id INTEGER PRIMARY KEY,
    path BLOB NOT NULL UNIQUE
) STRICT;

CREATE TABLE sessions (
    id TEXT PRIMARY KEY,
    workspace INTEGER NOT NULL REFERENCES workspaces,
    model TEXT NOT NULL,
    title TEXT NOT NULL DEFAULT '',
    messages INTEGER NOT NULL DEFAULT 0,
    -- How many of the messages Knowledge has been drawn from.
    distilled INTEGER NOT NULL DEFAULT 0,
    created_at INTEGER NOT NULL,
    updated_at INTEGER NOT NULL
) STRICT;
CREATE INDEX sessions_by_use ON sessions (workspace, updated_at);

-- These are long, and would slow down listing.
CREATE TABLE session_settings (
    session TEXT PRIMARY KEY REFERENCES sessions ON DELETE CASCADE,
    json TEXT NOT NULL
) STRICT;

CREATE TABLE messages (
    session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    position INTEGER NOT NULL,
    json TEXT NOT NULL,
    -- SHA-256 of the previous message's hash and this JSON.
    hash BLOB NOT NULL,
    created_at INTEGER NOT NULL,
    PRIMARY KEY (session, position)
) STRICT;

CREATE TABLE calls (
    session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    position INTEGER NOT NULL,
    ordinal INTEGER NOT NULL,
    state TEXT NOT NULL CHECK (state IN ('planned', 'started', 'completed')),
    PRIMARY KEY (session, position, ordinal)
) STRICT, WITHOUT ROWID;

CREATE TABLE summaries (
    session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    covers INTEGER NOT NULL,
    -- The hash of the last message that it covers.
    prefix_hash BLOB NOT NULL,
    text TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    PRIMARY KEY (session, covers)
) STRICT;

CREATE TABLE knowledge (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    workspace INTEGER NOT NULL REFERENCES workspaces,
    key TEXT NOT NULL,
    active INTEGER NOT NULL,
    pinned INTEGER NOT NULL DEFAULT 0,
    updated_at INTEGER NOT NULL,
    UNIQUE (workspace, key)
) STRICT;
CREATE INDEX knowledge_by_rank ON knowledge (workspace, pinned, updated_at);

CREATE TABLE knowledge_versions (
    knowledge INTEGER NOT NULL REFERENCES knowledge ON DELETE CASCADE,
    version INTEGER NOT NULL,
    text TEXT NOT NULL,
    -- The Session that a model drew it from, which may be gone; null if the user wrote it.
    source TEXT,
    created_at INTEGER NOT NULL,
    PRIMARY KEY (knowledge, version)
) STRICT, WITHOUT ROWID;

-- The active versions. A row's id is (workspace << 32) + knowledge, so a workspace is one range.
CREATE VIRTUAL TABLE knowledge_index USING fts5 (
    key, text, content = '', contentless_delete = 1, tokenize = 'porter unicode61'
);

-- A job is deleted when it is done.
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    kind TEXT NOT NULL CHECK (kind IN ('compaction', 'distillation')),
    failures INTEGER NOT NULL DEFAULT 0,
    error TEXT,
    due_at INTEGER NOT NULL,
    UNIQUE (session, kind)
) STRICT;

-- Who has a Session or a job.
CREATE TABLE leases (
    name TEXT PRIMARY KEY,
    token INTEGER NOT NULL,
    host TEXT NOT NULL,
    boot TEXT NOT NULL,
    pid INTEGER NOT NULL,
    renewed_at INTEGER NOT NULL
) STRICT;

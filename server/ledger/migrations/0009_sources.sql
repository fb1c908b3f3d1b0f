-- What the source of a pipe must remember, such as the shapes of the tables that it mirrors.
CREATE TABLE source_states (pipe TEXT PRIMARY KEY, state TEXT NOT NULL);  -- JSON

-- Operators' calls, on their way to the replica that runs a pipe's source.
CREATE TABLE source_orders (
    id         TEXT PRIMARY KEY,
    pipe       TEXT NOT NULL,
    request    TEXT NOT NULL,  -- JSON
    answer     TEXT,           -- JSON
    wanted_ms  BIGINT NOT NULL -- when its caller last waited for it
);

-- The run that holds the rows of each post that had an Idempotency-Key.
CREATE TABLE post_keys (
    table_key TEXT NOT NULL,
    post_key  TEXT NOT NULL,
    digest    TEXT NOT NULL,  -- of the body
    run_id    TEXT NOT NULL,
    PRIMARY KEY (table_key, post_key)
);
CREATE INDEX post_keys_by_run ON post_keys (run_id);

-- The tables of the `ledger` catalogs. A dropped table keeps its row for a month, so that no late commit brings it back.
CREATE TABLE pointers (
    folder_key TEXT PRIMARY KEY,
    catalog    TEXT NOT NULL,
    namespace  TEXT,             -- JSON: its levels. Null once the table is dropped, as is the next
    name_key   TEXT,             -- JSON: the namespace and the name
    pointer    TEXT NOT NULL,    -- JSON
    changed_ms BIGINT NOT NULL
);
CREATE UNIQUE INDEX pointers_by_name ON pointers (catalog, name_key);
CREATE INDEX pointers_by_namespace ON pointers (catalog, namespace);

CREATE TABLE namespaces (
    catalog    TEXT NOT NULL,
    namespace  TEXT NOT NULL,  -- JSON: its levels, as is the next
    parent     TEXT NOT NULL,
    properties TEXT NOT NULL,  -- JSON
    PRIMARY KEY (catalog, namespace)
);
CREATE INDEX namespaces_by_parent ON namespaces (catalog, parent);

-- The runs that one CommitRuns has frozen.
CREATE TABLE joint_runs (run_id TEXT PRIMARY KEY, joint_id TEXT NOT NULL);
CREATE INDEX joint_runs_by_joint ON joint_runs (joint_id);

-- When a catalog client that may write last loaded a table. Clean-ups spare what it may be about to commit.
CREATE TABLE client_visits (table_key TEXT PRIMARY KEY, seen_ms BIGINT NOT NULL);

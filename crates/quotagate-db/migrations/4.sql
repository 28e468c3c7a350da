-- One row, made by the first node that starts. It signs the pages' links and cookies.
CREATE TABLE signing_secrets (id BIGINT PRIMARY KEY, secret BYTEA NOT NULL);

-- Forms that have been sent, so that sending one again does nothing on any node.
CREATE TABLE used_forms (id TEXT PRIMARY KEY, expires BIGINT NOT NULL);
CREATE INDEX used_forms_by_expiry ON used_forms (expires);

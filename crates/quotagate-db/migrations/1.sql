CREATE TABLE instance (id TEXT NOT NULL);

-- Sequences and totals. Updating a row locks it until the commit, so numbers become visible in order.
CREATE TABLE counters (name TEXT PRIMARY KEY, value BIGINT NOT NULL);
INSERT INTO counters VALUES
    ('changes', 0), ('audit_serial', 0), ('audit_user_bytes', 0), ('audit_anonymous_bytes', 0);

-- Times are Unix milliseconds. `seq` is the change that last touched a row.
CREATE TABLE users (
    id TEXT PRIMARY KEY,
    seq BIGINT, -- null for a user who only has keys
    roles TEXT NOT NULL DEFAULT '',
    org TEXT,
    limits TEXT NOT NULL DEFAULT '{}'
);
CREATE INDEX users_by_seq ON users (seq) WHERE seq IS NOT NULL;

CREATE TABLE api_keys (
    number BIGINT PRIMARY KEY, -- the change that made the key
    seq BIGINT NOT NULL,
    id TEXT NOT NULL UNIQUE,
    user_id TEXT NOT NULL,
    name TEXT NOT NULL,
    hint TEXT NOT NULL,
    scopes TEXT NOT NULL,
    item TEXT,
    figure BIGINT,
    created BIGINT NOT NULL,
    expires BIGINT,
    revoked BIGINT,
    digest BYTEA NOT NULL,
    old_digest BYTEA,
    old_expires BIGINT
);
CREATE INDEX api_keys_by_seq ON api_keys (seq);
CREATE INDEX api_keys_by_user ON api_keys (user_id, number);
CREATE INDEX api_keys_by_item ON api_keys (item, number) WHERE item IS NOT NULL;

CREATE TABLE resets (
    seq BIGINT PRIMARY KEY,
    node BIGINT NOT NULL,
    created BIGINT NOT NULL,
    subject TEXT NOT NULL
);

CREATE TABLE audit_blocks (
    id BIGINT PRIMARY KEY, -- the serial number of its last record
    first_serial BIGINT NOT NULL,
    first_time BIGINT NOT NULL,
    last_time BIGINT NOT NULL,
    part BIGINT NOT NULL,
    slow BIGINT NOT NULL,
    mergeable BIGINT NOT NULL,
    raw_bytes BIGINT NOT NULL,
    bytes BIGINT NOT NULL,
    bloom BYTEA NOT NULL
);
CREATE INDEX audit_newest_of_part ON audit_blocks (part, last_time, id, first_time);
CREATE INDEX audit_newest ON audit_blocks (last_time, id, first_time, part);
CREATE INDEX audit_oldest ON audit_blocks (first_time, id, last_time, part);
CREATE INDEX audit_mergeable ON audit_blocks (id) WHERE mergeable = 1;

CREATE TABLE audit_data (
    id BIGINT PRIMARY KEY REFERENCES audit_blocks ON DELETE CASCADE,
    serials BYTEA NOT NULL,
    data BYTEA NOT NULL
);

-- The last batch that each running gateway wrote, so that a repeated write changes nothing.
CREATE TABLE audit_writers (id BIGINT PRIMARY KEY, batch BIGINT NOT NULL, seen BIGINT NOT NULL);

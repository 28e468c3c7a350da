-- The counters of durable budgets. `id` starts with whose it is; `expires` is in Unix microseconds.
CREATE TABLE durable_counts (id BYTEA PRIMARY KEY, state BYTEA NOT NULL, expires BIGINT NOT NULL);
CREATE INDEX durable_counts_by_expiry ON durable_counts (expires);

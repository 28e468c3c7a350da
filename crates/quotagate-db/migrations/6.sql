-- What each node has charged of a durable counter, so that it can write back what is missing.
ALTER TABLE durable_counts ADD COLUMN shares BYTEA;

-- The nodes that have shares. Once `lease` (Unix milliseconds) has passed, a node's shares may be dropped.
CREATE TABLE count_nodes (id BIGINT PRIMARY KEY, lease BIGINT NOT NULL);

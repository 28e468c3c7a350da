-- Whose records a block holds: 0 for many callers', 1 for admin records, and else a hash of one caller,
-- which is negative for an address.
ALTER TABLE audit_blocks ADD COLUMN owner BIGINT NOT NULL DEFAULT 0;
CREATE INDEX audit_of_owner ON audit_blocks (owner, last_time, id) WHERE owner <> 0;

-- The size of the blocks of each owner but 0.
CREATE TABLE audit_owners (owner BIGINT PRIMARY KEY, bytes BIGINT NOT NULL);

-- The retention that running nodes were started with. `max_age` and `seen` are in milliseconds.
CREATE TABLE audit_retention (
    max_age BIGINT NOT NULL,
    max_bytes BIGINT NOT NULL,
    seen BIGINT NOT NULL,
    PRIMARY KEY (max_age, max_bytes)
);
